"""Group norm, batch norm and FiLM, of channels-last tensors [samples, ..., width]."""

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.ops import precision
from paddle_embodied.ops.cpu import native


def group_norm(x: Tensor, weight: Tensor, bias: Tensor, groups: int, epsilon: float) -> Tensor:
    """Normalises each sample's equal runs of channels."""
    samples, *cells, width = x.shape
    if width % groups or weight.shape != [width] or bias.shape != [width]:
        raise ValueError(f"A tensor of shape {x.shape} does not fit {groups} groups, or a weight of {weight.shape}.")
    if native.handles(x, weight, bias):
        sizes = samples, math.prod(cells), width, groups, epsilon
        return native.apply(_GroupNorm, x, weight, bias, sizes, [])
    with precision.in_float32():  # Paddle's own group norm loses digits where the mean is large
        grouped = precision.widened(x).reshape([samples, math.prod(cells), groups, width // groups])
        centred = grouped - grouped.mean([1, 3], keepdim=True)
        normalized = centred * (centred.square().mean([1, 3], keepdim=True) + epsilon).rsqrt()
        return normalized.reshape(x.shape) * precision.widened(weight) + precision.widened(bias)


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises each channel over the whole batch. Also gives the channels' means and variances, as constants."""
    *cells, width = x.shape
    if weight.shape != [width] or bias.shape != [width]:
        raise ValueError(f"A tensor of shape {x.shape} does not fit a weight of shape {weight.shape}, or its bias.")
    if native.handles(x, weight, bias):
        moments: list[Tensor] = []
        y = native.apply(_GroupNorm, x, weight, bias, (1, math.prod(cells), width, width, epsilon), moments)
        return y, *moments[0].reshape([2, width]).unbind()
    mean, variance = paddle.zeros([width]), paddle.zeros([width])  # at a momentum of 0 they become the batch's
    rows = x.reshape([-1, 1, 1, width])
    y = paddle.nn.functional.batch_norm(rows, mean, variance, weight, bias, True, 0.0, epsilon, "NHWC")
    return y.reshape(x.shape), mean, variance


def folded(kernel: Tensor, norm: Sequence[Tensor], epsilon: float) -> tuple[Tensor, Tensor]:
    """The kernel and the bias of a convolution that a frozen batch norm follows.

    `norm` is that one's weight, bias, mean and variance.
    """
    weight, bias, mean, variance = norm
    if any(item.shape != kernel.shape[-1:] for item in norm):
        raise ValueError(f"A kernel of shape {kernel.shape} does not fit a norm of shape {weight.shape}.")
    if native.handles(kernel, *norm) and not native.needs_gradient(*norm):
        scale, shift = native.new_buffer(weight.shape), native.new_buffer(weight.shape)
        native.call("frozen_norm", *norm, scale, shift, weight.shape[0], epsilon)
        return native.apply(_ScaledChannels, kernel, scale), shift
    scale = weight * (variance + epsilon).rsqrt()
    return kernel.astype("float32") * scale, bias - mean * scale


def film(x: Tensor, table: Tensor) -> Tensor:
    """x [samples, steps, width] times a scale plus a shift. `table` has each sample's two, or its shift alone."""
    samples, steps, width = x.shape
    if table.shape not in ([samples, width], [samples, 2 * width]):
        raise ValueError(f"A table of shape {table.shape} cannot modulate a tensor of shape {x.shape}.")
    has_scale = table.shape[1] > width
    if native.handles(x, table):
        return native.apply(_Film, x, table, (samples, steps, width, has_scale))
    *scale, shift = table.astype(x.dtype).unsqueeze(1).split(1 + has_scale, axis=2)
    return (x * scale[0] if scale else x) + shift


class _GroupNorm(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, sizes: tuple, found: list[Tensor]) -> Tensor:
        """The moments are added to `found`."""
        native.note_inputs(ctx, x, weight, bias)
        y, moments = native.new_buffer(x.shape), native.new_buffer([sizes[0], 2, sizes[2]])
        native.call("group_norm_forward", x, weight, bias, y, moments, *sizes)
        ctx.save_for_backward(x, weight, moments)
        ctx.sizes = sizes
        found.append(moments)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        buffers = native.gradient_buffers(ctx)
        native.call("group_norm_backward", *ctx.saved_tensor(), d_y, *buffers, *ctx.sizes)
        return native.gradients(ctx, *buffers)


def _scaled_channels(x: Tensor, scale: Tensor) -> Tensor:
    y = native.new_buffer(x.shape)
    native.call("residual_forward", None, x, scale, None, y, math.prod(x.shape[:-1]), x.shape[-1], 1)
    return y


class _ScaledChannels(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(scale)
        return _scaled_channels(x, scale)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        return _scaled_channels(d_y, *ctx.saved_tensor()), None


class _Film(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, sizes: tuple) -> Tensor:
        native.note_inputs(ctx, x, table)
        ctx.save_for_backward(x, table)
        ctx.sizes, y = sizes, native.new_buffer(x.shape)
        native.call("film_forward", x, table, y, *sizes)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, table = ctx.saved_tensor()
        d_x, d_table = native.new_buffer(x.shape), native.new_buffer(table.shape)
        native.call("film_backward", x, table, d_y, d_x, d_table, *ctx.sizes)
        return native.gradients(ctx, d_x, d_table)
