"""What NVIDIA's GPUs, Kunlun's XPUs and plug-in devices each do in their own way."""

import contextlib
from collections.abc import Iterator

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.ops import internals, precision
from paddle_embodied.ops.devices.base import Device

_LARGEST_PINNED = 1 << 27  # bytes. Pinned memory is never given back, so large weights go the ordinary way
_FIRST_WITH_BFLOAT16 = 8  # Ampere's compute capability


class Cuda(Device):
    has_graphs = True

    def upload(self, array: np.ndarray, is_batch: bool = False) -> Tensor:
        """Through pinned memory, so that the host does not wait for the copy."""
        if array.size and (is_batch or array.nbytes <= _LARGEST_PINNED):
            return paddle.to_tensor(array, place="gpu_pinned").cuda(blocking=False)
        return super().upload(array)

    def make_deterministic(self) -> None:
        paddle.set_flags({"FLAGS_cudnn_deterministic": True, "FLAGS_embedding_deterministic": 1})

    def has_bfloat16(self) -> bool:
        return paddle.is_compiled_with_rocm() or paddle.device.cuda.get_device_capability()[0] >= _FIRST_WITH_BFLOAT16


class Xpu(Device):
    def has_bfloat16(self) -> bool:
        """Paddle's autocast decides by the chip's generation, so its answer must agree with the kernel's."""
        return paddle.amp.is_bfloat16_supported(self.name) and super().has_bfloat16()


class PlugIn(Device):
    def count(self) -> int:
        return sum(name.partition(":")[0] == self.kind for name in paddle.device.get_available_custom_device())

    def flashmask_attention(self, q: Tensor, k: Tensor, v: Tensor, columns: Tensor) -> Tensor:
        """Paddle's public function first reads flags that only its CUDA build defines."""
        return internals.flashmask_kernel(q, k, v, columns)

    @contextlib.contextmanager
    def _bfloat16_autocast(self) -> Iterator[None]:
        """Paddle allows bfloat16 only to four vendors by name. So this enters as float16, and then changes the type."""
        with (
            paddle.amp.auto_cast(dtype="float16", custom_black_list=set(precision.SUMMING_OPERATIONS)),
            internals.AutocastType("bfloat16"),
        ):
            yield
