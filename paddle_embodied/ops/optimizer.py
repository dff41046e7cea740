"""Updates of dense float32 buffers, in place."""

import math

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.ops import internals
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.self_check import SelfCheck

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the polynomial's factors, from the constant one up
_LEAST_NORM = 1e-7


@paddle.no_grad()
def adam(
    weight: Tensor,
    gradient: Tensor,
    first: Tensor,
    second: Tensor,
    *,
    step: int,
    rate: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    decay: float = 0.0,
    l2: float = 0.0,
    gradient_scale: float = 1.0,
) -> None:
    """Update number `step`, from 1. `decay` is AdamW's; `l2` is added to the gradient, as Adam does."""
    if ADAMW_CHECK.allows(weight):
        gradient = gradient if gradient_scale == 1 else gradient * gradient_scale
        gradient = gradient + weight * l2 if l2 else gradient
        internals.fused_adamw([weight, gradient, first, second], step, rate, (beta1, beta2), epsilon, decay)
        return
    keep, correction = 1 - rate * decay, math.sqrt(1 - beta2**step)
    rate, epsilon = rate * correction / (1 - beta1**step), epsilon * correction
    if native.handles(weight, gradient):
        scalars = map(float, (gradient_scale, l2, keep, beta1, beta2, rate, epsilon))
        native.call("adam", weight, gradient, first, second, weight.shape[0], *scalars)
        return
    gradient = gradient * gradient_scale + weight * l2
    first.scale_(beta1).add_(gradient * (1 - beta1))
    second.scale_(beta2).add_(gradient.square() * (1 - beta2))
    weight.scale_(keep).subtract_(first * rate / (second.sqrt() + epsilon))


def _exercise_adam(x: Tensor, y: Tensor) -> list[Tensor]:
    """Updates windows of larger buffers, which must change in place and nowhere else."""
    weight, gradient = (item.detach().flatten() for item in (x, y))
    buffers = [weight.clone(), gradient, paddle.zeros_like(weight), paddle.zeros_like(weight)]
    settings = {"rate": 0.3, "beta1": 0.8, "beta2": 0.9, "epsilon": 0.1, "decay": 0.2, "l2": 0.1, "gradient_scale": 0.5}
    for step in (1, 2):
        adam(*(internals.window(buffer, 16, 1001) for buffer in buffers), step=step, **settings)
    return buffers


ADAMW_CHECK = SelfCheck("AdamW", _exercise_adam, float32_only=True)


@paddle.no_grad()
def sgd(
    weight: Tensor,
    gradient: Tensor,
    velocity: Tensor | None = None,
    *,
    rate: float,
    momentum: float = 0.0,
    nesterov: bool = False,
    l2: float = 0.0,
    gradient_scale: float = 1.0,
) -> None:
    direction = gradient * gradient_scale + weight * l2
    if velocity is not None:
        velocity.scale_(momentum).add_(direction)
        direction = direction + velocity * momentum if nesterov else velocity
    weight.subtract_(direction * rate)


@paddle.no_grad()
def muon(
    weight: Tensor, gradient: Tensor, momentum: Tensor, *, rate: float, beta: float, iterations: int, decay: float = 0.0
) -> None:
    """For one whole matrix."""
    # This gives the update about the size of AdamW's, so that one learning rate serves both.
    keep, rate = 1 - rate * decay, rate * 0.2 * math.sqrt(max(weight.shape))
    if native.handles(weight, gradient, momentum) and weight.is_contiguous() and momentum.is_contiguous():
        scalars = map(float, (beta, keep, rate, _LEAST_NORM, *_NEWTON_SCHULZ))
        native.call("muon", weight, gradient, momentum, *weight.shape, iterations, *scalars)
        return
    new_part = gradient * (1 - beta)
    momentum.scale_(beta).add_(new_part)
    weight.scale_(keep).subtract_(_orthogonalised(new_part + momentum * beta, iterations) * rate)


def _orthogonalised(matrix: Tensor, iterations: int) -> Tensor:
    """The Newton-Schulz iteration, which moves every singular value towards 1."""
    is_tall, (constant, linear, square) = matrix.shape[0] > matrix.shape[1], _NEWTON_SCHULZ
    x = matrix.T if is_tall else matrix
    x = x / paddle.linalg.norm(x).clip(min=_LEAST_NORM)
    for _ in range(iterations):
        gram = paddle.matmul(x, x, transpose_y=True)
        x = paddle.addmm(x, paddle.addmm(gram, gram, gram, beta=linear, alpha=square), x, beta=constant)
    return (x.T if is_tall else x).contiguous()


def sum_of_squares(buffers: list[Tensor]) -> Tensor | float:
    """On an accelerator the result stays there, so that it can be read together with other numbers."""
    if not buffers:
        return 0.0
    if not buffers[0].place.is_cpu_place():  # which may have no float64
        return paddle.stack(list(map(internals.squared_norm, buffers))).sum()
    if not native.handles(*buffers):
        return float(paddle.add_n([buffer.square().sum(dtype="float64") for buffer in buffers]))
    totals = np.zeros((len(buffers), 1))
    for buffer, total in zip(buffers, totals, strict=True):
        native.call("sum_of_squares", buffer, total, buffer.shape[0])
    return float(totals.sum())
