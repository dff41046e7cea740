"""Trainable convolutions of channels-last grids, [images, rows, columns, width], with zeros beyond their edges."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from paddle_embodied.ops import precision
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.exporting import exportable


@exportable
def unfold(x: Tensor, kernel: int, stride: int) -> Tensor:
    """The window around every `stride`-th cell, ordered (channel, row, column). With a linear layer, a convolution."""
    if kernel % 2 == 0 or stride < 1:
        raise ValueError(f"A window needs an odd side and a positive stride, not {kernel} and {stride}.")
    images, rows, columns, width = x.shape
    shape = [images, -(-rows // stride), -(-columns // stride), width * kernel**2]
    if native.handles(x):
        return native.apply(_Unfold, x, shape, (*x.shape, kernel, stride))
    windows = functional.unfold(x.transpose([0, 3, 1, 2]), kernel, stride, kernel // 2)
    return windows.transpose([0, 2, 1]).reshape(shape)


@exportable
def depthwise(x: Tensor, weight: Tensor, bias: Tensor, plus_input: bool = False) -> Tensor:
    """Convolves each channel with its own kernel, and adds x if `plus_input`. The weight is [width, 1, 3, 3]."""
    _, _, _, width = x.shape
    if weight.shape != [width, 1, 3, 3] or bias.shape != [width]:
        raise ValueError(f"A grid of shape {x.shape} does not fit a kernel of shape {weight.shape}, or its bias.")
    if native.handles(x, weight, bias):
        return native.apply(_Depthwise, x, weight, bias, plus_input)
    x, weight, bias = (precision.cast(item, precision.half_dtype() or x.dtype) for item in (x, weight, bias))
    with precision.in_float32():  # autocast does not know this kind of convolution
        y = functional.conv2d(x, weight, bias, padding=1, groups=width, data_format="NHWC")
    return x + y if plus_input else y


class _Unfold(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: list[int], sizes: tuple[int, ...]) -> Tensor:
        ctx.sizes, y = sizes, native.new_buffer(shape)
        native.call("unfold_forward", x, y, *sizes)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Tensor:
        d_x = native.new_buffer(ctx.sizes[:4])
        native.call("unfold_backward", d_y, d_x, *ctx.sizes)
        return d_x


class _Depthwise(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, plus_input: bool) -> Tensor:
        ctx.plus_input = plus_input
        native.note_inputs(ctx, x, weight, bias)
        ctx.save_for_backward(x, weight)
        y = native.new_buffer(x.shape)
        native.call("depthwise", x, weight, bias, y, False, plus_input, *x.shape)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, weight = ctx.saved_tensor()
        d_x, d_weight, d_bias = native.gradient_buffers(ctx)
        if d_x is not None:
            native.call("depthwise", d_y, weight, None, d_x, True, ctx.plus_input, *x.shape)
        if d_weight is not None or d_bias is not None:
            native.call("depthwise_parameters", x, d_y, d_weight, d_bias, *x.shape)
        return native.gradients(ctx, d_x, d_weight, d_bias)
