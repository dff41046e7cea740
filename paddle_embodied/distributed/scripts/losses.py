"""Turns a loss that was computed from this rank's rows into the loss of the whole batch, or stops the script.

Each sum or mean over rows is replaced by that over all ranks' rows, and the few operations that follow it are run
again. So any function of such totals is one process's, by construction. Only the totals cross ranks.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.errors import UserError
from paddle_embodied.core.files import digest
from paddle_embodied.core.trees import leaves, map_leaves
from paddle_embodied.distributed.comm.scheduler import Phase
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.scripts import tracking
from paddle_embodied.distributed.scripts.parts import Derived, Operand, Reduction, Total, Unknown
from paddle_embodied.distributed.sharding.refusals import script_line
from paddle_embodied.ops.arrays import to_array

MEND = 'Say what the loss is over a batch with enable_auto_dp(loss="mean") or loss="sum", or use dist.global_mean.'


def with_whole_value(own: Tensor, value: Any, slope: float) -> Tensor:
    """A tensor that has this value, and `slope` times the gradient of `own`."""
    whole = paddle.to_tensor(np.asarray(value, "float64").reshape(own.shape)).astype(own.dtype)
    if own.stop_gradient:
        return whole
    own = paddle.where(own.isnan(), paddle.zeros_like(own), own) if slope == 0 else own  # the mean of no elements
    return (own - own.detach()) * slope + whole


def whole_loss(loss: Tensor, keeps_fillers: bool = False) -> Tensor:
    """Every rank calls it. The average of the ranks' gradients of the result is the whole batch's gradient."""
    part = loss.batch_part
    if isinstance(part, Total) and part.scaled_at:
        part = tracking.ambiguous(part.share, part.scaled_at)
    totals = list(_history(part, set())) if isinstance(part, Total) else []
    reductions = [item for item in totals if isinstance(item, Reduction)]
    steps = [item for item in totals if isinstance(item, Derived)]
    constants = [(step.line, item) for step in steps for item in leaves(step.arguments, Tensor)]
    constants += [(script_line(), loss)] * (part is None)
    report = world().sum_object("loss.backward()", _report(part, reductions, steps, constants), Phase.LOSS)
    _check(report, reductions, constants)
    values: dict[Total, Tensor] = {}
    for place, item in enumerate(reductions):
        sums, count = report["sums"][str(place)], report["counts"][str(place)]
        own_count = _count(item) if keeps_fillers or not item.share.is_filler else 0.0
        inverse = 1.0 if item.count is None else 1 / count if count else 0.0
        value = [number * inverse for number in sums.values()]
        values[item] = with_whole_value(item.own, value, world().size * own_count * inverse)

    def resolved(argument: Any) -> Any:
        if isinstance(argument, Operand):
            argument = values[argument.total].detach() if argument.stop_gradient else values[argument.total]
        return argument.clone() if isinstance(argument, Tensor) else argument  # an operation may work in place

    for step in steps:
        args, kwargs = map_leaves(resolved, step.arguments)
        values[step] = tracking.results_of(step.name, args, step.function(*args, **kwargs))[step.index]
    return loss if part is None else values[part]


def _history(total: Total, seen: set[Total]) -> Iterator[Total]:
    """Each total that it was computed from, after its own operands."""
    if total not in seen:
        seen.add(total)
        for operand in leaves(total.arguments, Operand) if isinstance(total, Derived) else ():
            yield from _history(operand.total, seen)
        yield total


def _count(item: Reduction) -> float:
    return 1.0 if item.count is None else float(item.count)


def _numbers(tensor: Tensor) -> list[float]:
    return to_array(tensor).astype("float64").ravel().tolist()


def _report(part: Any, reductions: list[Reduction], steps: list[Derived], constants: list) -> dict[str, Any]:
    """Summed over the ranks, a dict lists the distinct values."""
    problems = [] if part is None or isinstance(part, Total) else [_problem(part)]
    form: list[tuple] = [(item.count is None, item.own.shape) for item in reductions]
    form += [(item.name, map_leaves(_described, item.arguments)) for item in steps]
    counts = [0.0 if item.share.is_filler else _count(item) for item in reductions]
    sums = [
        [n * count if count else 0.0 for n in _numbers(item.own)]
        for item, count in zip(reductions, counts, strict=True)
    ]
    checks = [math.fsum(np.nan_to_num(_numbers(item), posinf=0, neginf=0)) for _, item in constants]
    return {
        "ranks": 1,
        "problems": dict.fromkeys(problems, 1),
        "forms": {digest(form): 1},
        "shapes": {digest([item.share.shapes for item in reductions if item.count is not None]): 1},
        "counts": dict(enumerate(counts)),
        "sums": {place: dict(enumerate(numbers)) for place, numbers in enumerate(sums)},
        "constants": dict(enumerate(checks)),
        "squares": {place: number * number for place, number in enumerate(checks)},
    }


def _problem(part: Any) -> str:
    return part.reason if isinstance(part, Unknown) else f"{script_line()}: This loss is no sum or mean over the batch."


def _described(argument: Any) -> Any:
    return type(argument).__name__ if isinstance(argument, Operand | Tensor) else repr(argument)


def _check(report: dict[str, Any], reductions: list[Reduction], constants: list) -> None:
    """All ranks get the same report, so all stop together."""
    ranks, problems = report["ranks"], list(report["problems"])
    if ranks < world().size or len(report["forms"]) > 1:
        problems.append(
            f"{script_line()}: The ranks have computed this loss in different ways, by a branch or a Python number "
            "that comes from their own rows."
        )
    elif len(report["shapes"]) > 1:
        line = next(item.line for item in reductions if item.count is not None)
        problems.append(f"{line}: The ranks' samples differ in shape, so this may be a mean over samples or elements.")
    else:
        for place, (line, _) in enumerate(constants):
            square = report["constants"][str(place)] ** 2
            if ranks * report["squares"][str(place)] - square > 1e-9 * square:
                problems.append(
                    f"{line}: A value here differs between the ranks, and did not come from the loader's tensors "
                    "through Paddle's operations alone."
                )
    if problems:
        raise UserError(f"{problems[0]} {MEND}")
