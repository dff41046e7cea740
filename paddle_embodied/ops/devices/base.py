"""What the rest of the package asks of the device that a process computes on."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.ops import precision


@dataclass(frozen=True)
class Device:
    """Its methods suit any accelerator. Each kind of device overrides those in which it differs."""

    name: str  # as Paddle spells it, such as "cpu", "gpu:0" or "npu:3"
    is_accelerator: ClassVar[bool] = True
    has_graphs: ClassVar[bool] = False

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    def count(self) -> int:
        """How many devices of this kind the process can see."""
        return sum(name.partition(":")[0] == self.kind for name in paddle.device.get_available_device())

    def activate(self) -> None:
        """New tensors go to this device from now on. A new thread must call it too, or it would use device 0."""
        paddle.set_device(self.name)
        paddle.empty([1])  # the driver learns of the choice only through an operation

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Activates this device for a block, and then the one that was active before."""
        before = paddle.get_device()
        self.activate()
        try:
            yield
        finally:
            if before != self.name:
                paddle.set_device(before)

    @contextlib.contextmanager
    def computing(self, dtype: str) -> Iterator[None]:
        """Around a call of a network, on any thread."""
        with self.in_use(), self.autocast(dtype):
            yield

    def upload(self, array: np.ndarray, is_batch: bool = False) -> Tensor:
        """Arrays of a batch come again at every step, so a device may keep staging memory for them."""
        return paddle.to_tensor(array, place=self.name)

    def synchronize(self) -> None:
        """Waits for the computing stream. Collectives that it has not been told to wait for go on."""
        paddle.device.current_stream(self.name).synchronize()

    def make_deterministic(self) -> None:
        logging.getLogger(__name__).warning(
            f"--deterministic-mode does nothing on {self.kind}: Paddle has such kernels only for CUDA."
        )

    def flashmask_attention(self, q: Tensor, k: Tensor, v: Tensor, columns: Tensor) -> Tensor:
        return paddle.nn.functional.flashmask_attention(q, k, v, columns)

    def has_bfloat16(self) -> bool:
        """Whether it multiplies matrices in bfloat16."""
        return _multiplies_bfloat16(self.name)

    def prefers_bfloat16(self) -> bool:
        """Whether that is its type where the user names none."""
        return self.is_accelerator and self.has_bfloat16()

    def may_autocast(self, dtype: str) -> bool:
        """Whether a plan's float32 layers must be shielded from autocast, in a run of this type."""
        return True

    def autocast(self, dtype: str) -> AbstractContextManager[Any]:
        """In this block matrix products run in `dtype` if the device has it, and long sums in float32."""
        if dtype == "bfloat16" and self.has_bfloat16():
            return self._bfloat16_autocast()
        return precision.without_autocast()

    def _bfloat16_autocast(self) -> AbstractContextManager[Any]:
        return paddle.amp.auto_cast(dtype="bfloat16", custom_black_list=set(precision.SUMMING_OPERATIONS))


@functools.cache
def _multiplies_bfloat16(name: str) -> bool:
    try:
        with precision.in_float32():
            ones = paddle.to_tensor(np.ones((8, 8), np.float32), place=name).astype("bfloat16")
            return paddle.matmul(ones, ones).dtype == paddle.bfloat16
    except (RuntimeError, NotImplementedError, ValueError, OSError):  # Paddle's ways to say that it has no kernel
        return False
