"""The host's processor. Its tensors are float32, though it may store weights and multiply matrices in bfloat16."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.ops import internals, precision
from paddle_embodied.ops.cpu import products
from paddle_embodied.ops.devices.base import Device


class Cpu(Device):
    is_accelerator = False

    def count(self) -> int:
        return 1

    def activate(self) -> None:
        if paddle.get_device() != self.name:
            paddle.set_device(self.name)

    def upload(self, array: np.ndarray, is_batch: bool = False) -> Tensor:
        return internals.copy_of_array(array)

    def synchronize(self) -> None:
        """Its kernels have finished when they return."""

    def make_deterministic(self) -> None:
        """It always is."""

    def has_bfloat16(self) -> bool:
        return products.has_bfloat16()

    def may_autocast(self, dtype: str) -> bool:
        return dtype == "bfloat16" and self.has_bfloat16()

    def _bfloat16_autocast(self) -> AbstractContextManager[Any]:
        return precision.cpu_bfloat16(True)
