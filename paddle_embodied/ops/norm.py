"""Norms and residuals whose scale, shift or gate may differ from token to token.

Such a table is [width] for all tokens, or [rows, width] with `groups`: an int32 tensor that gives each token's row.
"""

import math
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.ops import precision
from paddle_embodied.ops.compiling import compiled
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.exporting import exportable
from paddle_embodied.ops.gpu import norm as fused
from paddle_embodied.ops.modulation import for_tokens, in_runs, modulated, table_gradient
from paddle_embodied.ops.self_check import SelfCheck


def rms_norm(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    groups: Tensor | None = None,
    *,
    epsilon: float = 1e-6,
    plus_one: bool = False,
) -> Tensor:
    """x / rms(x) * scale + shift over the last axis, or * (1 + scale) if `plus_one`."""
    return _norm(x, scale, shift, groups, False, epsilon, plus_one)


def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    groups: Tensor | None = None,
    *,
    epsilon: float = 1e-6,
    plus_one: bool = False,
) -> Tensor:
    """As `rms_norm`, after taking the mean away."""
    return _norm(x, scale, shift, groups, True, epsilon, plus_one)


def gated_residual(x: Tensor, branch: Tensor, gate: Tensor, groups: Tensor | None = None) -> Tensor:
    """x + gate * branch."""
    if x.shape != branch.shape:
        raise ValueError(f"The residual {x.shape} and its branch {branch.shape} differ in shape.")
    if (result := compiled(_plain_residual, x, branch, gate, groups)) is not None:
        return result
    if native.handles(x, branch, gate):
        return native.apply(_Residual, x, branch, gate, groups, _sizes(x, groups, gate))
    if _is_lean(x):
        dtype = precision.half_dtype() or x.dtype
        runs, gate = in_runs(precision.cast(branch, dtype), groups, precision.kept_cast(gate, dtype))
        return precision.cast(x, dtype) + (runs * gate if runs is branch else (runs * gate).reshape(x.shape))
    return _plain_residual(x, branch, gate, groups)


RMS_NORM_CHECK = SelfCheck("RMS norm", lambda x, y: [rms_norm(x + 1), rms_norm(x, y[0], y[1], plus_one=True)])
LAYER_NORM_CHECK = SelfCheck("layer norm", lambda x, y: [layer_norm(x + 1), layer_norm(x, y[0], y[1], plus_one=True)])
GATED_RESIDUAL_CHECK = SelfCheck("gated residual", lambda x, y: [gated_residual(x, y, y[0])])


def _is_lean(x: Tensor) -> bool:
    """Whether to use the forms that save only their inputs. The plain ones keep a float32 copy of each factor."""
    return not x.place.is_cpu_place() and not native.is_plain() and 0 not in x.shape


def _plain_residual(x: Tensor, branch: Tensor, gate: Tensor, groups: Tensor | None) -> Tensor:
    return x + for_tokens(gate, groups, x) * branch


def _sizes(x: Tensor, groups: Tensor | None, *tables: Tensor | None) -> tuple[int, int, int]:
    """Rows, width and table rows, checked: the kernels trust them."""
    *leading, width = x.shape
    rows, shapes = math.prod(leading), [table.shape for table in tables if table is not None] or [[width]]
    table_rows = math.prod(shapes[0]) // width
    is_uneven = [shape for shape in shapes if shape[-1] != width or math.prod(shape) != table_rows * width]
    if is_uneven or (groups is None and table_rows != 1):
        raise ValueError(f"Scales, shifts and gates for {x.shape} must be [{width}], or [rows, {width}] with groups.")
    if groups is not None and (groups.dtype != paddle.int32 or groups.shape != [rows]):
        raise ValueError(_about_groups(rows, width, table_rows))
    return rows, width, table_rows


def _about_groups(rows: int, width: int, table_rows: int) -> str:
    return f"groups must be {rows} int32 values below {table_rows}."


@exportable
def _norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    groups: Tensor | None,
    centred: bool,
    epsilon: float,
    plus_one: bool,
) -> Tensor:
    """It sums in float32. Under autocast the result is narrowed once, for all the products that read it."""
    settings = (x, scale, shift, groups, centred, epsilon, plus_one)
    if (result := compiled(_plain_norm, *settings)) is not None:
        return result.astype(precision.half_type() or x.dtype)
    if (LAYER_NORM_CHECK if centred else RMS_NORM_CHECK).allows(x):
        return fused.norm(*settings)
    if native.handles(x, scale, shift):
        sizes, offset = _sizes(x, groups, scale, shift), float(plus_one or scale is None)
        return native.apply(_Norm, x, scale, shift, groups, sizes, centred, offset, float(epsilon))
    if _is_lean(x):
        return _LeanNorm.apply(*settings, precision.half_type() or x.dtype)
    return _plain_norm(*settings)


def _plain_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    groups: Tensor | None,
    centred: bool,
    epsilon: float,
    plus_one: bool,
) -> Tensor:
    return modulated(_normalised(x, centred, epsilon)[0], scale, shift, groups, plus_one).astype(x.dtype)


def _normalised(x: Tensor, centred: bool, epsilon: float) -> tuple[Tensor, Tensor]:
    """In float32, with the factor that each row was multiplied by."""
    y = x.astype("float32")
    if centred:
        y = y - y.mean(-1, keepdim=True)
    factor = paddle.rsqrt(y.square().mean(-1, keepdim=True) + epsilon)
    return y * factor, factor


class _LeanNorm(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        groups: Tensor | None,
        centred: bool,
        epsilon: float,
        plus_one: bool,
        dtype: Any,
    ) -> Tensor:
        native.note_inputs(ctx, x, scale, shift, groups)
        ctx.save_for_backward(x, *([] if scale is None else [scale]))
        ctx.settings = groups, centred, epsilon, plus_one, None if shift is None else (shift.shape, shift.dtype)
        with precision.in_float32():
            scale, shift = precision.widened(scale), precision.widened(shift)
            return modulated(_normalised(x, centred, epsilon)[0], scale, shift, groups, plus_one).astype(dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, *tables = ctx.saved_tensor()
        scale: Any = tables[0] if tables else None
        groups, centred, epsilon, plus_one, shift_kind = ctx.settings
        _, wants_scale, wants_shift, _ = native.wanted_gradients(ctx)
        d_y = d_y.astype("float32")
        normalised, factor = _normalised(x, centred, epsilon)
        d_scale = table_gradient(d_y * normalised, groups, scale.shape, scale.dtype) if wants_scale else None
        d_shift = table_gradient(d_y, groups, *shift_kind) if wants_shift else None
        d_normalised = modulated(d_y, precision.widened(scale), None, groups, plus_one)
        d_x = d_normalised - normalised * (d_normalised * normalised).mean(-1, keepdim=True)
        if centred:
            d_x = d_x - d_normalised.mean(-1, keepdim=True)
        return native.gradients(ctx, (d_x * factor).astype(x.dtype), d_scale, d_shift, None)


class _Norm(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        groups: Tensor | None,
        sizes: tuple[int, int, int],
        centred: bool,
        offset: float,
        epsilon: float,
    ) -> Tensor:
        native.note_inputs(ctx, x, scale, shift, groups)
        y, moments = native.new_buffer(x.shape), native.buffer_for_backward(ctx, [sizes[0], 2])
        settings = (*sizes, centred, offset, epsilon)
        native.call("norm_forward", x, scale, shift, groups, y, moments, *settings, refusal=_about_groups(*sizes))
        ctx.save_for_backward(x, moments, *([] if scale is None else [scale]))
        ctx.groups, ctx.settings = groups, (*sizes, centred, offset)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, moments, scale = (*ctx.saved_tensor(), None)[:3]
        buffers = native.gradient_buffers(ctx)
        native.call("norm_backward", x, scale, ctx.groups, moments, d_y, *buffers[:3], *ctx.settings)
        return native.gradients(ctx, *buffers)


class _Residual(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, gate: Tensor, groups: Tensor | None, sizes: tuple) -> Tensor:
        native.note_inputs(ctx, x, branch, gate, groups)
        ctx.save_for_backward(branch, gate)
        ctx.groups, ctx.sizes = groups, sizes
        y = native.new_buffer(x.shape)
        native.call("residual_forward", x, branch, gate, groups, y, *sizes, refusal=_about_groups(*sizes))
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        _, d_branch, d_gate, _ = native.gradient_buffers(ctx)
        native.call("residual_backward", *ctx.saved_tensor(), ctx.groups, d_y, d_branch, d_gate, *ctx.sizes)
        return native.gradients(ctx, d_y, d_branch, d_gate, None)
