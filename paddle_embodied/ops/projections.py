"""Several linear layers that read one input, such as queries, keys and values, as one operation."""

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.ops import precision
from paddle_embodied.ops.cpu import native, products
from paddle_embodied.ops.linear import Affine, separate_products
from paddle_embodied.ops.rearranging import column_parts
from paddle_embodied.ops.self_check import SelfCheck


def projections(x: Tensor, layers: Sequence[Affine], parts: int = 1, head_size: int | None = None) -> list[Tensor]:
    """Each layer's result, cut into `parts` equal runs of columns.

    With `head_size`, each is [tokens, heads, head size], whatever the leading axes of x were.
    """
    shape = x.shape
    widths = [products.check_shapes(shape, *layer) for layer in layers]
    if any(width % (parts * (head_size or 1)) for width in widths):
        raise ValueError(f"{widths} outputs cannot be cut into {parts} parts, with heads of {head_size}.")
    parameters = [tensor for layer in layers for tensor in layer]
    if products.can_join(x, parameters[::2], *parameters[1::2]):
        return list(native.apply(_Projections, x, widths, parts, head_size, *parameters))
    return cut(separate_products(x, layers), parts, head_size)


def cut(results: Sequence[Tensor], parts: int, head_size: int | None) -> list[Tensor]:
    """The results of whole layers, as `projections` gives them."""
    if parts > 1:
        results = [part for y in results for part in column_parts(y, parts)]
    if head_size is None:
        return list(results)
    return [y.reshape(_result_shape(y.shape, y.shape[-1], head_size)) for y in results]


def _result_shape(shape: Sequence[int], width: int, head_size: int | None) -> list[int]:
    return [*shape[:-1], width] if head_size is None else [math.prod(shape[:-1]), width // head_size, head_size]


def _exercise(x: Tensor, y: Tensor) -> list[Tensor]:
    return projections(x[:, : y.shape[0]] / 16, [Affine(y, y[0]), Affine(x[:, :64])], parts=2, head_size=16)


PROJECTIONS_CHECK = SelfCheck("joined projections", _exercise)


class _Projections(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, widths: list[int], parts: int, head_size: int | None, *parameters: Any
    ) -> tuple[Tensor, ...]:
        """`parameters` are a weight and a bias for each layer."""
        shape, weights, results = x.shape, parameters[::2], []
        native.note_inputs(ctx, x, *parameters)
        ctx.save_for_backward(*weights, *([] if all(weight.stop_gradient for weight in weights) else [x]))
        ctx.owners = products.gradient_owners(weights)
        ctx.in_bfloat16 = precision.is_cpu_bfloat16()
        ctx.products = [
            (layer, products.sizes_of(shape, width, part, parts))
            for layer, width in enumerate(widths)
            for part in range(parts)
        ]
        for layer, sizes in ctx.products:
            y = native.new_buffer(_result_shape(shape, sizes[-1], head_size))
            results.append(
                products.forward(ctx.in_bfloat16, x, weights[layer], parameters[2 * layer + 1], None, y, sizes)
            )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> Any:
        saved = ctx.saved_tensor()
        d_x, *d_parameters = native.gradient_buffers(ctx, ctx.owners)
        x = saved[-1] if len(saved) > len(d_parameters) // 2 else None
        for place, ((layer, sizes), d_y) in enumerate(zip(ctx.products, d_results, strict=True)):
            buffers = d_x, *d_parameters[2 * layer : 2 * layer + 2]
            products.backward(ctx.in_bfloat16, x, saved[layer], d_y, buffers, sizes, adds=place > 0)
        return native.gradients(ctx, d_x, *d_parameters)
