"""A transformer's whole MLP, with its residual, as one operation."""

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.ops import internals, precision
from paddle_embodied.ops.activation import ACTIVATIONS, activation
from paddle_embodied.ops.compiling import is_compiling
from paddle_embodied.ops.cpu import native, products
from paddle_embodied.ops.linear import Affine, linear, separate_products
from paddle_embodied.ops.self_check import SelfCheck


def feed_forward(
    x: Tensor, inner: Sequence[Affine], kind: str, outer: Affine, residual: Tensor | None = None
) -> Tensor:
    """residual + outer(kind(inner[0](x))). A second inner layer's result multiplies the activation's."""
    parameters = [tensor for layer in (outer, *inner) for tensor in layer]
    if is_compiling() or not products.can_join(x, parameters[::2], *parameters[1::2], residual):
        return linear(_hidden(x, inner, kind), *outer, residual)
    shape = x.shape
    (hidden,) = {products.check_shapes(shape, *layer) for layer in inner}
    result_shape = [*shape[:-1], products.check_shapes([hidden], *outer)]
    products.check_residual(residual, result_shape)
    return native.apply(_FeedForward, residual, x, hidden, result_shape, list(ACTIVATIONS).index(kind), *parameters)


def _hidden(x: Tensor, inner: Sequence[Affine], kind: str) -> Tensor:
    weight, bias = inner[0]
    is_plain_gelu = kind == "gelu_tanh" and len(inner) == 1 and bias is not None
    if is_plain_gelu and not native.needs_gradient(x, weight, bias) and GELU_PRODUCT_CHECK.allows(x):
        dtype = precision.half_dtype() or x.dtype
        return internals.gelu_product(*(precision.cast(item, dtype) for item in (x, weight, bias)))
    gate, *up = separate_products(x, inner)
    return activation(gate, kind, *up)


GELU_PRODUCT_CHECK = SelfCheck(
    "product with GELU",
    lambda x, y: [_hidden(x[:, : y.shape[0]] / 16, [Affine(y, y[0])], "gelu_tanh")],
    has_backward=False,
)


def _exercise(x: Tensor, y: Tensor) -> list[Tensor]:
    inputs, inner = x[:, : y.shape[0]] / 16, [Affine(y, y[0]), Affine(x)]
    return [feed_forward(inputs, layers, "silu", Affine(y.T / 16), inputs) for layers in (inner, inner[:1])]


FEED_FORWARD_CHECK = SelfCheck("joined MLP", _exercise)


class _FeedForward(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor | None, x: Tensor, hidden: int, shape: list[int], kind: int, *parameters: Any
    ) -> Tensor:
        """`parameters` are a weight and a bias for the outer layer, and then for each inner one."""
        weights, biases, in_bfloat16 = parameters[::2], parameters[1::2], precision.is_cpu_bfloat16()
        inner_sizes, inner_shape = products.sizes_of(x.shape, hidden), [math.prod(shape[:-1]), hidden]
        outer_sizes = products.sizes_of(inner_shape, shape[-1])
        inner = [
            products.forward(in_bfloat16, x, weight, bias, None, native.new_buffer(inner_shape), inner_sizes)
            for weight, bias in zip(weights[1:], biases[1:], strict=True)
        ]
        activated = native.new_buffer(inner_shape)
        native.call("activation", *(*inner, None)[:2], None, activated, None, math.prod(inner_shape), kind)

        native.note_inputs(ctx, residual, x, *parameters)
        # A frozen layer keeps no input.
        inputs = {"activated": activated} if not weights[0].stop_gradient else {}
        inputs |= {} if all(weight.stop_gradient for weight in weights[1:]) else {"x": x}
        ctx.save_for_backward(*inputs.values(), *weights, *inner)
        ctx.owners = products.gradient_owners(weights)
        ctx.settings = list(inputs), len(weights), in_bfloat16, kind, inner_sizes, outer_sizes
        return products.forward(
            in_bfloat16, activated, weights[0], biases[0], residual, native.new_buffer(shape), outer_sizes
        )

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        names, layers, in_bfloat16, kind, inner_sizes, outer_sizes = ctx.settings
        saved = iter(ctx.saved_tensor())
        inputs = {name: next(saved) for name in names}
        weights, inner = [next(saved) for _ in range(layers)], list(saved)
        d_inner = [native.new_buffer(item.shape) for item in inner]
        d_x, *d_parameters = native.gradient_buffers(ctx, ctx.owners, first=1)
        buffers = d_inner[0], *d_parameters[:2]
        products.backward(in_bfloat16, inputs.get("activated"), weights[0], d_y, buffers, outer_sizes)
        # The gradient of the activation's input takes the place of that of its result.
        count = math.prod(inner[0].shape)
        native.call("activation", *(*inner, None)[:2], d_inner[0], *(*d_inner, None)[:2], count, kind)
        for layer, d_result in enumerate(d_inner, 1):
            buffers = d_x, *d_parameters[2 * layer : 2 * layer + 2]
            products.backward(
                in_bfloat16, inputs.get("x"), weights[layer], d_result, buffers, inner_sizes, adds=layer > 1
            )
        return native.gradients(ctx, d_y, d_x, *d_parameters)
