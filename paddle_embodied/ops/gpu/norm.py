"""Norms by an accelerator's fused kernels. They sum in float32, whatever type they read and write."""

from paddle import Tensor
from paddle.incubate.nn import functional as incubating
from paddle.nn import functional

from paddle_embodied.ops import internals, precision
from paddle_embodied.ops.arrays import filled
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.modulation import has_one_row, in_runs
from paddle_embodied.ops.self_check import SelfCheck


def norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    groups: Tensor | None,
    centred: bool,
    epsilon: float,
    plus_one: bool,
) -> Tensor:
    """As `ops.layer_norm` if `centred`, or else `ops.rms_norm`. Under autocast the result is in half precision."""
    dtype, shape = precision.half_dtype() or x.dtype, x.shape
    with precision.in_float32():
        x = precision.cast(x, dtype)
        gain = None if scale is None else precision.kept_cast(scale, dtype, plus_one)
        shift = None if shift is None else precision.kept_cast(shift, dtype)
        if has_one_row(shift if gain is None else gain):
            return _fused(x, gain, shift, centred, epsilon)
        y, gain, shift = in_runs(_fused(x, None, None, centred, epsilon), groups, gain, shift)
        y = y if gain is None else y * gain
        return (y if shift is None else y + shift).reshape(shape)


def _fused(x: Tensor, gain: Tensor | None, shift: Tensor | None, centred: bool, epsilon: float) -> Tensor:
    width = x.shape[-1]
    gain = filled((width,), 1.0, x.dtype) if gain is None else gain if gain.ndim == 1 else gain.flatten()
    shift = shift if shift is None or shift.ndim == 1 else shift.flatten()
    if centred:
        return internals.layer_norm_kernel(x, gain, shift, epsilon)
    if shift is not None and not native.needs_gradient(x, gain, shift) and SHIFTED_NORM_CHECK.allows(x):
        return incubating.fused_rms_norm(x, gain, shift, epsilon, x.ndim - 1)[0]
    y = functional.rms_norm(x, [width], gain, epsilon)
    y = y if isinstance(y, Tensor) else y[0]
    return y if shift is None else y + shift


def _exercise(x: Tensor, y: Tensor) -> list[Tensor]:
    if native.is_plain():
        return [x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * y[0] + y[1]]
    return [_fused(x, y[0], y[1], False, 0.1)]


SHIFTED_NORM_CHECK = SelfCheck("RMS norm with a shift", _exercise, has_backward=False)
