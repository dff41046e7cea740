"""`backward()` and `paddle.grad` of a script: they weigh this rank's loss, and average the ranks' gradients."""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.scripts import tracking
from paddle_embodied.distributed.scripts.interception import untracked, with_dense_parameters
from paddle_embodied.distributed.scripts.losses import MEND, whole_loss
from paddle_embodied.distributed.scripts.parts import Own, Rows, Total
from paddle_embodied.distributed.scripts.state import Function, script
from paddle_embodied.distributed.sharding.refusals import refuse_unless
from paddle_embodied.ops import internals
from paddle_embodied.ops.arrays import to_floats


@contextlib.contextmanager
def _running_backward() -> Iterator[None]:
    running = script()

    def tell_engines() -> None:
        for optimizer in running.optimizers.values():
            optimizer.engine.is_in_inner_pass = running.backward_depth > 1
            optimizer.engine.counts_gradients = not (running.backward_depth and running.shares.current.is_filler)

    running.backward_depth += 1
    tell_engines()
    try:
        with untracked():
            yield
    finally:
        running.backward_depth -= 1
        tell_engines()


def _is_examined(outputs: list[Tensor]) -> bool:
    return script().shares.current.is_examined or any(item.batch_part for item in outputs)


def _examined_loss(outputs: list[Tensor], seeds: list, keeps_fillers: bool = False) -> Tensor:
    refuse_unless(all(seed is None for seed in seeds), f"A given gradient may make a sum or a mean of this. {MEND}")
    sums = [item.sum() if isinstance(item.batch_part, Rows) or item.size > 1 else item for item in outputs]
    loss = sum(sums[1:], sums[0])  # which is what Paddle differentiates
    with untracked():
        return whole_loss(loss, keeps_fillers)


def _weighed(outputs: list[Tensor]) -> list[Tensor]:
    factor = script().loss_factor(script().shares.current)
    return outputs if factor == 1 else [item * factor for item in outputs]


def _backward(original: Function, outputs: list[Tensor], seeds: list, retains: bool, *rest: Any) -> None:
    running, loss = script(), outputs[0]
    if running.backward_depth or world().is_local:
        with _running_backward():
            return original(outputs, seeds, retains, *rest)
    running.shares.note_backward()
    running.replicas.before_backward()
    if not running.shares.has_had_a_batch:
        running.streams.note_training_without_loader()
    is_examined = _is_examined(outputs)
    # Logs, schedules and early stopping then see what one process would.
    is_reported = len(outputs) == 1 and loss.size == 1 and not isinstance(loss.batch_part, Rows)
    with paddle.enable_grad():
        weighed = [_examined_loss(outputs, seeds)] if is_examined else _weighed(outputs)
    is_averaged = is_reported and not is_examined and running.shares.current.rows is not None
    is_averaged &= running.loss == "mean" or not running.has_global_mean  # which must not be added up again
    running.has_global_mean = False
    with _running_backward():
        own = to_floats(weighed)[0] if is_averaged else None
        original(weighed, [] if is_examined else seeds, retains, *rest)
        mean = running.replicas.after_backward(own)
        if is_averaged:
            internals.copy_into(loss, paddle.full(loss.shape, mean).astype(loss.dtype))
        elif is_reported and is_examined and weighed[0] is not loss:
            internals.copy_into(loss, weighed[0].detach().reshape(loss.shape).astype(loss.dtype))
            loss.batch_part = loss.batch_part if retains else None
    return None


def _partial_backward(original: Function, outputs: Any, inputs: Any, seeds: Any, retains: bool, *rest: Any) -> Any:
    """Gradients of weights are those of the whole batch. Gradients of the batch's tensors are this rank's rows."""
    running, creates_graph, factor = script(), rest[0], 1.0
    is_weight = [isinstance(item, internals.Parameter) or running.replicas.has(item) for item in inputs]
    is_shared = not running.backward_depth and not running.shares.is_alone
    is_examined = is_shared and _is_examined(outputs)
    parts, trains = [item.batch_part for item in outputs], is_shared and any(is_weight) and not creates_graph
    running.shares.backward_passes += trains
    with paddle.enable_grad():
        if is_examined and (any(is_weight) or any(isinstance(part, Total) for part in parts)):
            refuse_unless(
                not creates_graph or not any(is_weight), f"A weight's gradient is of this rank's rows. {MEND}"
            )
            outputs, seeds, factor = [_examined_loss(outputs, seeds, not any(is_weight))], [], 1 / world().size
        elif trains:
            outputs = _weighed(outputs)
    with contextlib.ExitStack() as stack, untracked():
        for optimizer in list(running.optimizers.values()) if creates_graph else ():
            stack.enter_context(optimizer.engine.differentiable_backward())
        gradients = list(original(outputs, inputs, seeds, retains, *rest))
        if trains and running.shares.current.rows is not None:
            running.replicas.average_results(inputs, gradients, is_weight)
    for place, (item, gradient) in enumerate(zip(inputs, gradients, strict=True)):
        if is_examined and gradient is not None and not is_weight[place] and any(parts):
            gradients[place] = gradient = gradient if factor == 1 else gradient * factor
            is_followed = all(isinstance(part, Rows | Total) for part in parts) and isinstance(
                item.batch_part, Rows | Own
            )
            share = next(filter(None, parts)).share
            cause = "Auto-DP cannot tell whether this gradient keeps the samples apart."
            gradient.batch_part = item.batch_part if is_followed else tracking.unknown(share, cause)
    return gradients


def backward(original: Function, *args: Any) -> None:
    with_dense_parameters(_backward, original, *args)


def partial_backward(original: Function, *args: Any) -> Any:
    return with_dense_parameters(_partial_backward, original, *args)
