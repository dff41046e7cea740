"""Norms by an accelerator's fused kernels, in float32."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from paddle_embodied.ops import precision
from paddle_embodied.ops.arrays import filled
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.modulation import for_tokens, modulated, table_gradient


def norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    groups: Tensor | None,
    centred: bool,
    epsilon: float,
    plus_one: bool,
    dtype: Any,
) -> Tensor:
    """As `ops.layer_norm` if `centred`, or else `ops.rms_norm`, with a result in `dtype`."""
    with precision.in_float32():
        x = x.astype("float32")
        if groups is not None or any(table is not None and table.ndim > 1 for table in (scale, shift)):
            normalised = _fused(x, None, None, centred, epsilon)
            return _Modulation.apply(normalised, scale, shift, groups, x.detach(), (centred, epsilon), plus_one, dtype)
        gain, shift = precision.widened(scale), precision.widened(shift)
        return _fused(x, gain + 1 if plus_one and gain is not None else gain, shift, centred, epsilon).astype(dtype)


def _fused(x: Tensor, gain: Tensor | None, shift: Tensor | None, centred: bool, epsilon: float) -> Tensor:
    width = x.shape[-1]
    rows, gain = x.reshape([-1, width]), filled((width,), 1.0) if gain is None else gain
    if centred:
        return functional.layer_norm(rows, [width], gain, shift, epsilon).reshape(x.shape)
    result = functional.rms_norm(rows, [width], gain, epsilon)
    return modulated((result if isinstance(result, Tensor) else result[0]).reshape(x.shape), None, shift, None, False)


class _Modulation(paddle.autograd.PyLayer):
    """Saves the norm's input, which the norm has saved anyway, and normalises it again for the scale's gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        normalised: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        groups: Tensor | None,
        x: Tensor,
        settings: tuple[bool, float],
        plus_one: bool,
        dtype: Any,
    ) -> Tensor:
        native.note_inputs(ctx, normalised, scale, shift, groups, x)
        gain = None if scale is None else scale.astype("float32") + 1 if plus_one else scale.astype("float32")
        ctx.save_for_backward(x, *([] if gain is None else [gain]))
        ctx.groups, ctx.settings = groups, settings
        ctx.kinds = [None if table is None else (table.shape, table.dtype) for table in (scale, shift)]
        return modulated(normalised, gain, precision.widened(shift), groups, False).astype(dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, *gain = ctx.saved_tensor()
        _, wants_scale, wants_shift, *_ = native.wanted_gradients(ctx)
        d_y, d_scale = d_y.astype("float32"), None
        if wants_scale:
            d_scale = table_gradient(d_y * _fused(x, None, None, *ctx.settings), ctx.groups, *ctx.kinds[0])
        d_shift = table_gradient(d_y, ctx.groups, *ctx.kinds[1]) if wants_shift else None
        d_normalised = d_y * for_tokens(gain[0], ctx.groups, d_y) if gain else d_y
        return native.gradients(ctx, d_normalised, d_scale, d_shift, None, None)
