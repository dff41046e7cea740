"""Where a policy that only acts is computed, and in which type its weights are kept."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied.core import paths
from paddle_embodied.core.errors import UserError, unknown
from paddle_embodied.nn.convolutions import Convolution
from paddle_embodied.nn.layers import Embedding, Linear, narrow_parameters, stack_siblings
from paddle_embodied.nn.time_cache import TimeCache
from paddle_embodied.ops import arrays, checklist, devices, internals, precision
from paddle_embodied.ops.cpu.products import SCALES, quantized

_TYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "int8": np.float32}  # of what is not quantized
_LEAST_QUANTIZED = 64  # inputs and outputs. Narrower layers read or write the robot's own numbers, and cost little


@dataclass(frozen=True)
class Placement:
    device: devices.Device
    dtype: str

    @staticmethod
    def choose(device: str = "auto", dtype: str | None = None) -> "Placement":
        """From `--device` and `--dtype`. Unset, the type is bfloat16 on an accelerator that has it."""
        if dtype is not None and dtype not in _TYPES:
            raise unknown("--dtype", dtype, _TYPES)
        found = devices.find(device)
        if dtype == "int8" and found.is_accelerator:
            raise UserError(f"--dtype int8 is for a CPU. On {found.name} use bfloat16, or add --device cpu.")
        with found.in_use():
            default = "bfloat16" if found.prefers_bfloat16() else "float32"
        return Placement(found, dtype or default)

    def computing(self) -> AbstractContextManager[Any]:
        """Around every call of the network or of an encoder."""
        return self.device.computing(self._product_type)

    @property
    def _product_type(self) -> str:
        """Beside 8-bit weights, rounding attention to bfloat16 loses little more."""
        return "float32" if self.dtype == "float32" else "bfloat16"

    def serving(self, on_change: Callable[[], None]) -> Callable[[], AbstractContextManager[Any]]:
        """As `computing`, for one policy. `on_change` is told when results that were kept no longer fit its weights."""
        cache = TimeCache()

        @contextlib.contextmanager
        def computing() -> Iterator[None]:
            with self.computing(), cache.in_use():
                if cache.drop_if_stale():
                    on_change()
                yield

        return computing

    def check_fused_operations(self) -> None:
        """Now, so that the first request does not wait for it."""
        if self.device.is_accelerator:
            with self.device.in_use():
                checklist.check_fused_operations(backward=False)

    def fill(
        self, layer: nn.Layer, read: Callable[[str], Any], float32: Iterable[str] = (), on_host: bool = False
    ) -> None:
        """Gives a lazily built layer its weights. The host narrows them, but for a CPU's norms and biases.

        With `on_host`, each of its layers has its weights on an accelerator only while it runs.
        """
        float32, on_host = list(float32), on_host and self.device.is_accelerator
        parts = {
            f"{name}.weight": part for name, part in layer.named_sublayers() if isinstance(part, Linear | Embedding)
        }
        kernels = {f"{name}.weight" for name, part in layer.named_sublayers() if isinstance(part, Convolution)}
        if not self.device.is_accelerator:  # images' convolutions are faster by Winograd's method, which is in float32
            kernels = {name for name, weight in layer.named_parameters() if name in kernels and weight.ndim == 3}
        narrow = kernels | (narrow_parameters(layer) if self.device.is_accelerator else parts.keys())
        with (devices.find("cpu") if on_host else self.device).in_use():
            for name, parameter in layer.named_parameters():
                values = np.asarray(read(name))
                rows = values[:1] if values.ndim > 1 and not values.strides[0] else values  # a repeated row goes once
                is_video_kernel = values.ndim == 5 and self.device.is_accelerator  # a CPU has no bfloat16 convolution
                is_wide_linear = isinstance(parts.get(name), Linear) and min(values.shape) >= _LEAST_QUANTIZED
                if self.dtype == "int8" and is_wide_linear:
                    rows, scales = quantized(rows)
                    setattr(parameter, SCALES, arrays.to_tensor(scales))
                elif is_video_kernel or (name in narrow and not any(paths.is_under(name, path) for path in float32)):
                    rows = rows.astype(_TYPES[self.dtype], copy=False)
                tensor = arrays.to_tensor(np.ascontiguousarray(rows))
                is_whole = rows.shape == values.shape
                internals.become(parameter, tensor if is_whole else tensor.expand(values.shape).contiguous())
            if self.device.is_accelerator and not on_host:
                stack_siblings(layer)
        for part in layer.sublayers(include_self=True) if on_host else ():
            if own := part.parameters(include_sublayers=False):
                part.forward = functools.partial(_with_weights_uploaded, part.forward, own)
        if self.device.may_autocast(self._product_type):
            precision.keep_in_float32(layer, float32)
        layer.eval()


def _with_weights_uploaded(forward: Callable[..., Any], parameters: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    with precision.in_float32():  # autocast would widen what is on the host
        kept = [internals.own_view(parameter) for parameter in parameters]
        uploaded = [values.to(paddle.get_device()) for values in kept]
    try:
        for parameter, values in zip(parameters, uploaded, strict=True):
            internals.become(parameter, values)
        return forward(*args, **kwargs)
    finally:
        for parameter, values in zip(parameters, kept, strict=True):
            internals.become(parameter, values)
