"""The C++ kernels of one linear layer. The operations that join several layers are made of these calls."""

import math
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.ops.cpu import native

# An int8 weight has a tensor of this name: for each column, what one step of its integers stands for.
SCALES = "scales"
_TRAINED_TYPES, _SERVED_TYPES = (paddle.float32,), (paddle.float32, paddle.bfloat16, paddle.int8)


def quantized(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A weight [in, out] as int8, and its scales. Each column's largest value becomes 127."""
    weight = weight.astype(np.float32, copy=False)
    scales = np.maximum(np.abs(weight).max(0), np.float32(1e-30)) / np.float32(127)
    return np.rint(weight / scales).astype(np.int8, order="C"), scales


def handles(x: Tensor, weights: Sequence[Tensor], *others: Tensor | None) -> bool:
    types = _TRAINED_TYPES if paddle.is_grad_enabled() else _SERVED_TYPES
    return native.handles(x, *others) and not [weight for weight in weights if weight.dtype not in types]


def can_join(x: Tensor, weights: Sequence[Tensor], *others: Tensor | None) -> bool:
    """A dry run takes the steps one by one, as an accelerator does."""
    return handles(x, weights, *others) and not native.is_skipping()


def check_shapes(shape: Sequence[int], weight: Tensor, bias: Tensor | None) -> int:
    """Returns the number of outputs. The kernels trust what it checks."""
    inputs, outputs = weight.shape
    if shape[-1] != inputs or (bias is not None and bias.shape != [outputs]):
        raise ValueError(f"An input of shape {shape} does not fit a weight of shape {weight.shape}, or its bias.")
    return outputs


def check_residual(residual: Tensor | None, result_shape: list[int]) -> None:
    if residual is not None and residual.shape != result_shape:
        raise ValueError(f"The residual {residual.shape} and its branch {result_shape} differ in shape.")


def gradient_owners(weights: Sequence[Tensor]) -> list[Tensor | None]:
    """For `native.gradient_buffers`, where the inputs are x and then each layer's weight and bias."""
    return [None, *(owner for weight in weights for owner in (native.buffer_owner(weight), None))]


def sizes_of(shape: Sequence[int], columns: int, part: int = 0, parts: int = 1) -> tuple[int, ...]:
    """For an input of this shape, and one of the equal parts of a weight's columns."""
    outputs = columns // parts
    return part * outputs, columns, math.prod(shape[:-1]), shape[-1], outputs


def forward(
    library: int, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, y: Tensor, sizes: tuple
) -> Tensor:
    """Fills y, and returns it."""
    if weight.dtype in _TRAINED_TYPES:
        native.call("linear_forward", library, x, weight, bias, residual, y, *sizes)
    elif weight.dtype == paddle.bfloat16:
        native.call("bfloat16_linear", library, x, weight, bias, residual, y, *sizes)
    else:
        native.call("int8_linear", x, weight, getattr(weight, SCALES), bias, residual, y, *sizes)
    return y


def backward(
    library: int,
    x: Tensor | None,
    weight: Tensor,
    d_y: Tensor,
    buffers: Sequence[Tensor | None],
    sizes: tuple,
    adds: bool = False,
) -> None:
    """`buffers` take the gradients of x, the weight and the bias. With `adds`, that of x is added to what it holds."""
    native.call("linear_backward", library, x, weight, d_y, *buffers, adds, *sizes)
