"""Convolution of channels-last video, for frozen layers."""

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.ops import native


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor, stride: Sequence[int], before: Sequence[int], after: Sequence[int]
) -> Tensor:
    """x is [clips, frames, height, width, in], and weight [out, in, frames, height, width]. No gradient flows.

    `before` and `after` count the zeros around the frames, the rows and the columns.
    """
    clips, *size, inputs = x.shape
    outputs, _, *kernel = weight.shape
    result = [(size[axis] + before[axis] + after[axis] - kernel[axis]) // stride[axis] + 1 for axis in range(3)]
    if inputs != weight.shape[1] or bias.shape != [outputs] or min(result) < 1:
        raise ValueError(f"A video of shape {x.shape} does not fit a kernel of shape {weight.shape}, or its bias.")
    if native.handles(x, weight, bias):
        y = native.empty([clips, *result, outputs], x)
        geometry = np.array([clips, inputs, outputs, *size, *result, *kernel, *stride, *before], np.int64)
        native.call("convolution_forward", x, weight, bias, y, geometry)
        return y
    dtype = paddle.float32 if x.place.is_cpu_place() else weight.dtype  # Paddle's CPU kernel has no bfloat16
    zeros = [count for axis in (2, 1, 0) for count in (before[axis], after[axis])]
    with paddle.no_grad():
        padded = paddle.nn.functional.pad(x.astype(dtype), zeros, data_format="NDHWC")
        y = paddle.nn.functional.conv3d(padded, weight.astype(dtype), stride=list(stride), data_format="NDHWC")
        return (y + bias.astype(dtype)).astype(x.dtype)
