"""`--cuda-graphs`: a micro-batch's forward and backward passes, recorded once for their shapes and then replayed."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.core.errors import UserError, one_line
from paddle_embodied.core.family import Batch
from paddle_embodied.core.trees import leaves, map_leaves
from paddle_embodied.distributed.sharding.optimizer import ShardedOptimizer
from paddle_embodied.ops.arrays import to_floats
from paddle_embodied.ops.graphs import Graph, shapes_of
from paddle_embodied.training.losses import weighted_loss

logger = logging.getLogger(__name__)

MAX_GRAPHS = 4  # each holds its own activations
MAX_WAITING = 32  # shapes that have been seen once
_TOLERANCE = 0.02

Passes = tuple[dict[str, Tensor], list[Tensor | None]]  # each loss term's sum, and each parameter's gradient


def _copied(tree: Any) -> Any:
    return map_leaves(lambda x: x.detach().clone() if isinstance(x, Tensor) else x, tree)


def _distance(first: Passes, second: Passes, weight: float = 1.0) -> float:
    """Between the gradients. The loss sums are left out, since they are far larger and would hide a difference."""
    pairs = zip(leaves(first[1], Tensor), leaves(second[1], Tensor), strict=True)
    squares = [(a - weight * b).astype("float32").square().sum() for a, b in pairs]
    return sum(to_floats(squares)) ** 0.5


class Graphs:
    """A batch is recorded when its shapes come a second time. Its first replay must match an ordinary pass."""

    def __init__(self, loss_sums: Callable[[Batch], Mapping[str, Tensor]], optimizer: ShardedOptimizer) -> None:
        self.loss_sums, self.optimizer = loss_sums, optimizer
        self._graphs: dict[Any, Graph] = {}
        self._waiting: dict[Any, tuple] = {}
        self._is_recording = True

    def replay(self, batch: Batch, weights: Mapping[str, float]) -> Passes | None:
        """Of the loss that `weights` make of the terms. None if this batch must run the ordinary way."""
        bare = dataclasses.replace(batch, counts={})  # type: ignore[type-var]
        inputs = bare, {term: paddle.full([], weight, "float32") if weight else 0.0 for term, weight in weights.items()}
        shapes = shapes_of(inputs)
        if shapes not in self._graphs and self._is_recording:
            if shapes in self._waiting:
                self._record(shapes, self._waiting.pop(shapes), inputs)
            elif len(self._waiting) < MAX_WAITING:
                self._waiting[shapes] = inputs
            else:
                self._stop_recording("few batches have the same shapes")
        return _copied(self._graphs[shapes](inputs)) if shapes in self._graphs else None

    def _passes(self, batch: Batch, weights: Mapping[str, Tensor]) -> Passes:
        sums = dict(self.loss_sums(batch))
        return sums, self.optimizer.gradients_of(weighted_loss(sums, weights))

    def _record(self, shapes: Any, earlier: tuple, inputs: tuple) -> None:
        if len(self._graphs) == MAX_GRAPHS:
            return self._stop_recording(f"the limit is {MAX_GRAPHS} sets of shapes")
        try:
            graph = self._checked_graph(earlier, inputs)
        except UserError:
            raise
        except Exception as failure:  # Paddle raises many kinds
            return self._stop_recording(one_line(failure))
        self._graphs[shapes] = graph
        return None

    def _checked_graph(self, earlier: tuple, inputs: tuple) -> Graph:
        """In this order, at most two sets of gradients exist at once."""
        wanted = self._passes(*inputs)
        tolerance = _TOLERANCE * _distance(wanted, wanted, 0)
        from_dropout = _distance(self._passes(*inputs), wanted)
        graph = Graph(self._passes, earlier)
        if not _distance(graph(inputs), wanted) <= 2 * from_dropout + tolerance:
            raise ValueError("a replay differs from an ordinary pass")
        del wanted
        if from_dropout > tolerance and _distance(_copied(graph.outputs), graph(inputs)) < from_dropout / 4:
            raise ValueError("each replay would repeat the same dropout masks")
        return graph

    def _stop_recording(self, cause: str) -> None:
        logger.warning(f"No more CUDA graphs are recorded: {cause}. Batches that have none run as usual.")
        self._is_recording = False
        self._waiting.clear()
