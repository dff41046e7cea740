"""Batch normalisation with the statistics of all ranks' rows. Only sums by channel cross ranks.

Paddle's own kernel normalises with those statistics as constants. What the gradient owes to their depending on the
input is linear in the input, so the same kernel computes that too.
"""

import math
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_embodied.distributed.comm.world import world
from paddle_embodied.ops import internals


def _sum_by_channel(x: Tensor, data_format: str) -> Tensor:
    if data_format.startswith("NC"):
        return x.reshape([x.shape[0], x.shape[1], math.prod(x.shape[2:])]).sum(2).sum(0)
    return x.reshape([math.prod(x.shape[:-1]), x.shape[-1]]).sum(0)


def _own_sums(x: Tensor, data_format: str) -> Tensor:
    """The sum, the sum of squares and the count, for each channel."""
    count = math.prod(x.shape) // x.shape[1 if data_format.startswith("NC") else -1]
    # The squares are taken around this rank's own mean, and combined in float64, so that a large mean costs no digits.
    mean = _sum_by_channel(x, data_format) / max(count, 1)
    centred = internals.normalized(x, mean, paddle.ones_like(mean), None, None, 0.0, data_format)
    squares, mean = _sum_by_channel(centred.square(), data_format).astype("float64"), mean.astype("float64")
    return paddle.stack([mean * count, squares + mean.square() * count, paddle.full_like(mean, count)])


class _Statistics(PyLayer):
    """Gives the mean, variance and count, and passes scale and shift on: their gradients are the sums `x` needs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, epsilon: float, data_format: str, counts: bool
    ) -> Any:
        ctx.label, ctx.options = f"a batch norm of {scale.shape[0]} channels", (epsilon, data_format)
        ctx.counts, ctx.wanted = counts, [not item.stop_gradient for item in (x, scale, shift)]
        sums = _own_sums(x.astype(scale.dtype), data_format) * float(counts)
        world().all_reduce(sums.reshape([-1]), ctx.label)
        mean = sums[0] / sums[2]
        statistics = [item.astype(scale.dtype) for item in (mean, sums[1] / sums[2] - mean.square(), sums[2])]
        ctx.save_for_backward(x, scale.clone(), *statistics)
        ctx.mark_non_differentiable(*statistics)
        return scale.clone(), shift.clone(), *statistics

    @staticmethod
    def backward(ctx: Any, d_scale: Tensor, d_shift: Tensor, *_: Tensor) -> Any:
        x, scale, mean, variance, count = ctx.saved_tensor()
        (epsilon, data_format), d_x = ctx.options, None
        if ctx.wanted[0]:
            sums = paddle.stack([d_scale, d_shift]) * float(ctx.counts)
            world().all_reduce(sums.reshape([-1]), f"the backward pass of {ctx.label}")
            slope, offset = sums * (scale * (variance + epsilon).rsqrt() / count * -float(ctx.counts))
            d_x = internals.normalized(x, mean, variance, slope, offset, epsilon, data_format)
        return tuple(item if wanted else None for item, wanted in zip((d_x, d_scale, d_shift), ctx.wanted, strict=True))


def batch_norm_over_ranks(
    x: Tensor,
    running: tuple[Tensor, Tensor],
    scale: Tensor | None,
    shift: Tensor | None,
    momentum: float,
    epsilon: float,
    data_format: str,
    counts: bool = True,
    unbiased: bool = False,
) -> Tensor:
    """In training mode. It also updates the running mean and variance, which PyTorch keeps `unbiased`.

    A filler batch has `counts=False`.
    """
    scale = paddle.ones_like(running[0]) if scale is None else scale
    shift = paddle.zeros_like(running[0]) if shift is None else shift
    with paddle.amp.auto_cast(False):
        scale, shift, mean, variance, count = _Statistics.apply(x, scale, shift, epsilon, data_format, counts)
        with paddle.no_grad():
            spread = variance * count / (count - 1).clip(1) if unbiased else variance
            for kept, new in zip(running, (mean, spread), strict=True):
                internals.copy_into(kept, kept * momentum + new.astype(kept.dtype) * (1 - momentum))
        return internals.normalized(x, mean, variance, scale, shift, epsilon, data_format)
