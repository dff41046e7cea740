"""The few numbers that cross ranks at a script's own word, and the block in which none does."""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.distributed.comm.scheduler import Phase
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.scripts.interception import on_local_tensors, untracked
from paddle_embodied.distributed.scripts.losses import with_whole_value
from paddle_embodied.distributed.scripts.shares import Share
from paddle_embodied.distributed.scripts.state import script
from paddle_embodied.ops.arrays import to_floats


def global_count(count: float | Tensor) -> float:
    """The sum of `count` over all ranks."""
    shares, (own,) = script().shares, to_floats([count])
    return own if shares.is_alone else world().sum_object("global_count()", 0.0 if shares.only_fillers else own)


@on_local_tensors
@untracked()
def global_mean(local_sum: Tensor, count: float | Tensor, total: float | None = None) -> Tensor:
    """The mean over all ranks, scaled so that the optimizer's average of the ranks' gradients is its gradient.

    To accumulate, pass as `total` the `global_count` of all the step's micro-batches. The step's values then add up.
    """
    running, (own_sum, own_count) = script(), to_floats([local_sum, count])
    share = local_sum.batch_part.share if local_sum.batch_part else running.shares.current
    if running.shares.is_alone:
        divisor = own_count if total is None else total
        return local_sum * (1 / divisor if divisor else 0.0)
    if total is not None:
        running.shares.note_total(own_count, total)
    report = {"sum": 0.0, "count": 0.0} if share.is_filler else {"sum": own_sum, "count": own_count}
    # With a total, ranks may have different numbers of micro-batches, so those that have finished are not awaited.
    report = world().sum_object("global_mean()", report, Phase.BARRIER if total is None else Phase.LOSS)
    divisor = report["count"] if total is None else total
    inverse = 1 / divisor if divisor else 0.0
    # `backward()` multiplies the loss by a factor, which is meant for its other terms.
    slope = 0.0 if share.is_filler else world().size * inverse / running.loss_factor(share)
    running.has_global_mean = True
    return with_whole_value(local_sum, report["sum"] * inverse, slope)


def barrier(group: Any = None) -> None:
    """Waits for all ranks, for longer than Gloo's 30 s. Meanwhile this rank joins the others' all-gathers."""
    if group is None:
        world().barrier("barrier()")
    else:
        paddle.distributed.barrier(group)


@contextlib.contextmanager
def local() -> Iterator[None]:
    """Around code that one rank runs alone: no loader is split, and no gradient or statistic is averaged."""
    ranks, shares = world(), script().shares
    before = ranks.is_local, shares.current
    ranks.is_local, shares.current = True, Share(is_whole=True)
    try:
        yield
    finally:
        ranks.is_local, shares.current = before
