"""Finds out why a step was skipped: which column of the data, or which layer, first went wrong."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from paddle_embodied.core.trees import leaves
from paddle_embodied.distributed.sharding.optimizer import ShardedOptimizer

OUT_OF_SCALE = 10.0  # a scaled state or action is mostly within 1, and this one alone gives a squared error of 100


class Outlier(NamedTuple):
    size: float
    sentence: str


class Inputs(NamedTuple):
    """What is known of a step's samples."""

    listed: str  # where they come from
    outlier: Outlier | None  # the largest scaled number among this rank's


def failing_layer(
    policy: nn.Layer, optimizer: ShardedOptimizer, run_forward: Callable[[], object], is_loss_finite: bool
) -> str:
    """Every rank calls it, while the optimizer still holds the step's gradient. Empty if nothing is found."""
    finished = _layers_in_order(policy, run_forward)
    optimizer.release_weights()
    # With its place, since a shared batch norm hands one rank's fault on to the others.
    failed = [(place, name) for place, name in enumerate(finished) if not finished[name]]
    own = failed[:1], optimizer.nonfinite_gradients()
    found = optimizer.world.all_gather_object("looking for the cause of a skipped step", [*own, list(finished)])
    outputs, gradients, layers = ([name for names in part for name in names] for part in zip(*found, strict=True))
    if outputs and not is_loss_finite:
        return f"The first layer whose output is not finite is {min(outputs)[1]}."
    if not is_loss_finite or not gradients:
        return ""

    def when_used(parameter: str) -> int:
        around = [index for index, layer in enumerate(layers) if parameter.startswith(f"{layer}.")]
        return min(around, default=-1)

    return f"In the backward pass, the first gradient that is not finite is that of {max(gradients, key=when_used)}."


@paddle.no_grad()
def _layers_in_order(policy: nn.Layer, run_forward: Callable[[], object]) -> dict[str, bool]:
    """Whether each layer's output is finite, in the order in which they finish. A failing one comes where it fails."""
    finished: dict[str, bool] = {}

    def note(name: str, _layer: nn.Layer, _inputs: Any, outputs: Any) -> None:
        floats = [item for item in leaves(outputs, Tensor) if item.is_floating_point()]
        is_finite = all(bool(item.astype("float32").isfinite().all()) for item in floats)
        if finished.get(name, True):
            finished.pop(name, None)
            finished[name] = is_finite

    hooks = [
        layer.register_forward_post_hook(functools.partial(note, name)) for name, layer in policy.named_sublayers()
    ]
    try:
        run_forward()
    finally:
        for hook in hooks:
            hook.remove()
    return finished


def explanation(metrics: Mapping[str, float], inputs: Sequence[Inputs], layer: str, has_updated: bool) -> str:
    """`inputs` are each rank's."""
    loss, outlier = metrics["loss"], max((Outlier(*item.outlier) for item in inputs if item.outlier), default=None)
    is_spike = math.isfinite(loss + metrics["grad_norm"])
    is_in_gradient = math.isfinite(loss) and not is_spike
    sentences = [f"Its loss was {loss:.4g}{', and its gradient was not finite' * is_in_gradient}."]
    if outlier and outlier.size > OUT_OF_SCALE:
        mend = "Check its units, leave the episode out, or start a run with --statistics data."
        sentences += [outlier.sentence, mend]
    else:
        sentences.append(layer)
        if not has_updated:
            sentences.append("No weight has been updated yet, so the cause is in the model or the data.")
        elif not is_in_gradient:
            sentences.append("If the loss had been rising, go back to an earlier checkpoint with a lower --lr-base.")
        if is_spike:
            sentences.append("If such a loss is normal here, raise --loss-spike-threshold.")
    sentences += [f"Its samples were {item.listed}." for item in inputs[:1]]
    return " ".join(filter(None, sentences))
