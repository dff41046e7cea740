"""Trainable convolution and pooling of [images, rows, columns, width], or of sequences [samples, steps, width]."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from paddle_embodied.ops import precision
from paddle_embodied.ops.cpu import native, products
from paddle_embodied.ops.exporting import exportable


def windows_of(shape: Sequence[int], kernel: Sequence[int], outputs: int, stride: int) -> tuple[np.ndarray, list[int]]:
    """`Windows` of windows.h, and the result's shape. A sequence is a grid of one row."""
    images, *size, inputs = shape
    padding = [(side - 1) // 2 for side in kernel]
    result = [
        (length + 2 * zeros - side) // stride + 1 for length, zeros, side in zip(size, padding, kernel, strict=True)
    ]
    row = [1] * (2 - len(size))
    pairs = [*row, *size, *row, *result, *row, *kernel, *row, *[stride] * len(size), *[0] * len(row), *padding]
    return np.array([images, inputs, outputs, *pairs], np.int64), [images, *result, outputs]


@exportable
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1, residual: Tensor | None = None
) -> Tensor:
    """The weight is [*kernel, in, out]. (kernel - 1) // 2 zeros lie beyond each edge. A `residual` is added."""
    *kernel, inputs, outputs = weight.shape
    if x.ndim != weight.ndim or x.shape[-1] != inputs or (bias is not None and bias.shape != [outputs]):
        raise ValueError(f"An input of shape {x.shape} does not fit a kernel of shape {weight.shape}, or its bias.")
    windows, shape = windows_of(x.shape, kernel, outputs, stride)
    if min(shape[1:]) < 1 or (residual is not None and residual.shape != shape):
        raise ValueError(f"The result of this convolution is {shape}. It must not be empty, or unlike its residual.")
    if products.handles(x, [weight], bias, residual):
        return native.apply(_Convolution, residual, x, weight, bias, windows, shape)
    y = _plain(functional.conv2d, x, weight, stride)
    y = y if bias is None else y + bias.astype(y.dtype)
    return y if residual is None else y + residual


@exportable
def convolve_transposed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Doubles the length of a sequence: the transpose of `convolve` at a stride of 2. The weight is [4, out, in]."""
    (samples, steps, inputs), outputs = x.shape, bias.shape[0]
    if weight.shape != [4, outputs, inputs]:
        raise ValueError(f"An input of shape {x.shape} does not fit a kernel of shape {weight.shape}, or its bias.")
    if products.handles(x, [weight]):
        shape = [samples, 2 * steps, outputs]
        y = native.apply(_TransposedConvolution, x, weight, windows_of(shape, [4], inputs, 2)[0], shape)
    else:
        y = _plain(functional.conv2d_transpose, x, weight, 2)
    return y + bias.astype(y.dtype)


def _plain(convolution: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
    if x.ndim == 3:
        return _plain(convolution, x.unsqueeze(1), weight.unsqueeze(0), stride).squeeze(1)
    if not precision.half_type():  # weights may be stored in bfloat16 where nothing computes in it
        weight = weight.astype(x.dtype)
    padding = [(side - 1) // 2 for side in weight.shape[:2]]
    return convolution(x, weight.transpose([3, 2, 0, 1]), stride=stride, padding=padding, data_format="NHWC")


@exportable
def max_pool(x: Tensor, kernel: int, stride: int) -> Tensor:
    """The largest value in the window around every `stride`-th cell of a grid."""
    if native.handles(x):
        return native.apply(_MaxPool, x, *windows_of(x.shape, [kernel, kernel], x.shape[3], stride))
    return functional.max_pool2d(x, kernel, stride, (kernel - 1) // 2, data_format="NHWC")


class _Convolution(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        windows: np.ndarray,
        shape: list[int],
    ) -> Tensor:
        native.note_inputs(ctx, residual, x, weight, bias)
        ctx.save_for_backward(weight, *([] if weight.stop_gradient else [x]))
        ctx.windows, ctx.owners, y = windows, [None, native.buffer_owner(weight)], native.new_buffer(shape)
        ctx.mode = products.mode_of(weight, precision.is_cpu_bfloat16())
        native.call("grid_convolution_forward", ctx.mode, x, weight, bias, residual, y, windows)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        weight, x = (*ctx.saved_tensor(), None)[:2]
        buffers = native.gradient_buffers(ctx, ctx.owners, first=1)
        native.call("grid_convolution_backward", ctx.mode, x, weight, d_y, *buffers, ctx.windows)
        return native.gradients(ctx, d_y, *buffers)


class _TransposedConvolution(paddle.autograd.PyLayer):
    """The two passes of a convolution change places."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, windows: np.ndarray, shape: list[int]) -> Tensor:
        native.note_inputs(ctx, x, weight)
        ctx.save_for_backward(x, weight)
        ctx.windows, ctx.owners, y = windows, [None, native.buffer_owner(weight)], native.new_buffer(shape)
        ctx.mode = products.mode_of(weight, precision.is_cpu_bfloat16())
        native.call("grid_convolution_backward", ctx.mode, None, weight, x, y, None, None, windows)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, weight = ctx.saved_tensor()
        d_x, d_weight = native.gradient_buffers(ctx, ctx.owners)
        if d_x is not None:
            native.call("grid_convolution_forward", ctx.mode, d_y, weight, None, None, d_x, ctx.windows)
        if d_weight is not None:
            native.call("grid_convolution_backward", ctx.mode, d_y, weight, x, None, d_weight, None, ctx.windows)
        return native.gradients(ctx, d_x, d_weight)


class _MaxPool(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, windows: np.ndarray, shape: list[int]) -> Tensor:
        y, taps = native.new_buffer(shape), native.buffer_for_backward(ctx, shape)
        native.call("max_pool_forward", x, y, taps, windows)
        ctx.save_for_backward(taps)
        ctx.windows, ctx.shape = windows, x.shape
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Tensor:
        d_x = native.new_buffer(ctx.shape)
        native.call("max_pool_backward", *ctx.saved_tensor(), d_y, d_x, ctx.windows)
        return d_x
