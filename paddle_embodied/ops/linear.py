"""A matrix product with its bias."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_embodied.ops import precision, self_check
from paddle_embodied.ops.cpu import native, products
from paddle_embodied.ops.exporting import exportable
from paddle_embodied.ops.gpu import linear as fused
from paddle_embodied.ops.self_check import SelfCheck


class Affine(NamedTuple):
    weight: Tensor  # [in, out]
    bias: Tensor | None = None


@exportable
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    """x [..., in] times weight [in, out], plus bias [out], plus a residual of the result's shape."""
    shape = x.shape
    result_shape = [*shape[:-1], products.check_shapes(shape, weight, bias)]
    products.check_residual(residual, result_shape)
    if self_check.is_on_accelerator(x) and 0 not in shape:
        return fused.linear(x, weight, bias, residual, LINEAR_CHECK)
    if residual is not None and not products.can_join(x, [weight], bias, residual):
        return residual + linear(x, weight, bias)
    if products.handles(x, [weight], bias):
        return native.apply(_Linear, residual, x, weight, bias, result_shape)
    if weight.dtype in precision.HALF_TYPES and x.dtype == paddle.float32:  # a policy that is only stored in bfloat16
        return linear(x, weight.astype("float32"), bias)
    if weight.dtype == paddle.int8:
        weight = weight.astype("float32") * getattr(weight, products.SCALES)
    return paddle.nn.functional.linear(x, weight, bias)


def separate_products(x: Tensor, layers: Sequence[Affine]) -> list[Tensor]:
    """Each layer's result. A served accelerator multiplies by the last two in one launch, if they are stacked."""
    x = precision.cast(x, precision.half_dtype() or x.dtype)
    pair = fused.stacked(x, layers[-2:]) if len(layers) > 1 and self_check.is_on_accelerator(x) else None
    if pair is None:
        return [linear(x, *layer) for layer in layers]
    both = paddle.matmul(x, pair)
    return [*(linear(x, *layer) for layer in layers[:-2]), *both.unbind()]


LINEAR_CHECK = SelfCheck("linear", lambda x, y: [linear(x[:, : y.shape[0]] / 16, y, y[0], x)])


class _Linear(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, shape: list[int]
    ) -> Tensor:
        native.note_inputs(ctx, residual, x, weight, bias)
        ctx.save_for_backward(weight, *([] if weight.stop_gradient else [x]))  # a frozen layer keeps no activation
        ctx.owners = products.gradient_owners([weight])
        ctx.in_bfloat16, ctx.sizes = precision.is_cpu_bfloat16(), products.sizes_of(x.shape, shape[-1])
        return products.forward(ctx.in_bfloat16, x, weight, bias, residual, native.new_buffer(shape), ctx.sizes)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        weight, x = (*ctx.saved_tensor(), None)[:2]
        buffers = native.gradient_buffers(ctx, ctx.owners, first=1)
        products.backward(ctx.in_bfloat16, x, weight, d_y, buffers, ctx.sizes)
        return native.gradients(ctx, d_y, *buffers)
