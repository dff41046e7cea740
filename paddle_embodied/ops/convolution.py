"""Convolution of channels-last video, for frozen layers."""

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.ops.activation import activation
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.norm import rms_norm

NORM_EPSILON = 1e-24  # as in winograd.cc


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Sequence[int],
    before: Sequence[int],
    after: Sequence[int],
    gain: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """x is [clips, frames, height, width, in], and weight [out, in, frames, height, width]. No gradient flows.

    `before` and `after` count the zeros around the frames, the rows and the columns. With a `gain`, x first goes
    through an RMS norm and SiLU. A `residual` is added to the result.
    """
    clips, *size, inputs = x.shape
    outputs, _, *kernel = weight.shape
    result = [(size[axis] + before[axis] + after[axis] - kernel[axis]) // stride[axis] + 1 for axis in range(3)]
    if inputs != weight.shape[1] or bias.shape != [outputs] or min(result) < 1:
        raise ValueError(f"A video of shape {x.shape} does not fit a kernel of shape {weight.shape}, or its bias.")
    shape = [clips, *result, outputs]
    if (gain is not None and gain.shape != [inputs]) or (residual is not None and residual.shape != shape):
        raise ValueError(f"The gain must be [{inputs}], and the residual {shape}.")
    is_native = native.handles(x, weight, bias, gain, residual)
    geometry = np.array([clips, inputs, outputs, *size, *result, *kernel, *stride, *before], np.int64)
    if is_native and (max(stride), kernel[2], before[2], after[2]) == (1, 3, 1, 1):
        y = native.new_buffer(shape)
        native.call("convolution_by_rows", x, weight, bias, y, geometry, gain, residual)
        return y
    with paddle.no_grad():
        if gain is not None:
            x = activation(rms_norm(x, gain, epsilon=NORM_EPSILON), "silu")
        if is_native:
            y = native.new_buffer(shape)
            native.call("convolution_forward", x, weight, bias, y, geometry)
        else:
            dtype = paddle.float32 if x.place.is_cpu_place() else weight.dtype  # Paddle's CPU kernel has no bfloat16
            both = np.minimum(before, after).tolist()  # the zeros that the kernel can add by itself
            padded = x.astype(dtype)
            if any(zeros := [side[axis] - both[axis] for axis in (2, 1, 0) for side in (before, after)]):
                padded = paddle.nn.functional.pad(padded, zeros, data_format="NDHWC")
            y = paddle.nn.functional.conv3d(padded, weight.astype(dtype), None, list(stride), both, data_format="NDHWC")
            y = (y + bias.astype(dtype)).astype(x.dtype)
        return y if residual is None else y + residual
