"""Linear layers on an accelerator. Paddle's own operations keep the weight itself for the backward pass."""

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from paddle_embodied.ops import internals, precision
from paddle_embodied.ops.self_check import SelfCheck

_STACK = "stacked_with_the_next"


def stack(first: Tensor, second: Tensor) -> None:
    """Moves two weights of one shape into one buffer, [2, in, out], of which each remains a view."""
    both = paddle.stack([first.detach(), second.detach()])
    for weight, values in zip((first, second), both.unbind(), strict=True):
        internals.become(weight, values)
    setattr(first, _STACK, both)


def stacked(x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]]) -> Tensor | None:
    """That buffer, if it still holds these two layers and can stand for them."""
    (first, bias), (second, other_bias) = layers
    both = vars(first).get(_STACK)
    if both is None or bias is not None or other_bias is not None or x.ndim != 2 or paddle.is_grad_enabled():
        return None
    places = both.data_ptr(), both.data_ptr() + math.prod(first.shape) * first.element_size()
    return both if (first.data_ptr(), second.data_ptr()) == places and both.dtype is x.dtype else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, check: SelfCheck) -> Tensor:
    """Under autocast the result is in half precision, also with a residual. `check` is of the product with a bias."""
    dtype = precision.half_dtype() or x.dtype
    x, weight = precision.cast(x, dtype), precision.cast(weight, dtype)
    if bias is None:
        y = paddle.matmul(x, weight)
    elif check.allows(x):
        y = internals.product_with_bias(x, weight, precision.cast(bias, dtype))
    else:
        y = paddle.matmul(x, weight) + precision.cast(bias, dtype)
    return y if residual is None else precision.cast(residual, dtype) + y
