"""The C++ kernels of one linear layer. The operations that join several layers are made of these calls."""

import math
import os
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.errors import unknown
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.cpu.machine import cpu_features

# An int8 weight has a tensor of this name: for each column, what one step of its integers stands for.
SCALES = "scales"
_TRAINED_TYPES, _FROZEN_TYPES = (paddle.float32,), (paddle.float32, paddle.bfloat16)
_SERVED_TYPES = (*_FROZEN_TYPES, paddle.int8)
_SETTING = "PADDLE_EMBODIED_CPU_BFLOAT16"


def has_bfloat16() -> bool:
    """Whether products are faster in it. The setting overrides that.

    AMD's instruction multiplies twice as many factors as its float32 one. Intel's is issued at most half as often.
    """
    choice = os.environ.get(_SETTING, "")
    if choice not in ("", "0", "1"):
        raise unknown(f"value of {_SETTING}", choice, ["0", "1"])
    is_faster = native.instruction_set() == "avx512_bf16" and "AuthenticAMD" in cpu_features()
    return (choice == "1" if choice else is_faster) and native.library() is not None


def quantized(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A weight [in, out] as int8, and its scales. Each column's largest value becomes 127."""
    weight = weight.astype(np.float32, copy=False)
    scales = np.maximum(np.abs(weight).max(0), np.float32(1e-30)) / np.float32(127)
    return np.rint(weight / scales).astype(np.int8, order="C"), scales


def handles(x: Tensor, weights: Sequence[Tensor], *others: Tensor | None) -> bool:
    return native.handles(x, *others) and all(map(takes_weight, weights))


def takes_weight(weight: Tensor) -> bool:
    if not paddle.is_grad_enabled():
        return weight.dtype in _SERVED_TYPES
    return weight.dtype in (_FROZEN_TYPES if weight.stop_gradient else _TRAINED_TYPES)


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


def mode_of(weight: Tensor, in_bfloat16: bool) -> int:
    """`Mode` of product.h."""
    return in_bfloat16 | 2 * (weight.dtype not in _TRAINED_TYPES)


def forward(
    in_bfloat16: bool, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, y: Tensor, sizes: tuple
) -> Tensor:
    """Fills y, and returns it."""
    if weight.dtype in _FROZEN_TYPES:
        native.call("linear_forward", mode_of(weight, in_bfloat16), x, weight, bias, residual, y, *sizes)
    else:
        native.call("int8_linear", x, weight, getattr(weight, SCALES), bias, residual, y, *sizes)
    return y


def backward(
    in_bfloat16: bool,
    x: Tensor | None,
    weight: Tensor,
    d_y: Tensor,
    buffers: Sequence[Tensor | None],
    sizes: tuple,
    adds: bool = False,
) -> None:
    """`buffers` take the gradients of x, the weight and the bias. With `adds`, that of x is added to what it holds."""
    native.call("linear_backward", mode_of(weight, in_bfloat16), x, weight, d_y, *buffers, adds, *sizes)
