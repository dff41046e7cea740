"""`serve --cuda-graphs`: a chunk's whole sampling, with its denoising loop, replayed as one graph."""

import collections
import logging
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from paddle_embodied.core.errors import UserError, one_line
from paddle_embodied.ops.arrays import to_floats
from paddle_embodied.ops.graphs import Graph, shapes_of

MAX_GRAPHS = 32  # each holds the memory of one call. The one that was used longest ago makes room
_MAX_WAITING = 64  # shapes that have been seen once, each with its batch
_TOLERANCE = 0.02


class ReplayedSampling:
    """Stands for a policy's `predict`. A batch is recorded when its shapes, such as a prompt's length, come again."""

    def __init__(self, predict: Callable[..., tuple[Tensor, Any]]) -> None:
        self._predict = predict
        self._graphs: collections.OrderedDict[Any, Graph] = collections.OrderedDict()
        self._waiting: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._is_recording = True

    def __call__(self, batch: Any, memory: Any = None, **options: Any) -> tuple[Tensor, Any]:
        if options:  # steering and guidance decide on the host what to compute
            return self._predict(batch, memory, **options)
        shapes = shapes_of(batch)
        if shapes in self._graphs:
            self._graphs.move_to_end(shapes)
            return self._graphs[shapes]((batch,)).clone(), None
        actions, memory = self._predict(batch, memory)
        if shapes in self._waiting and self._is_recording:
            self._record(shapes, self._waiting.pop(shapes), batch, actions)
        elif self._is_recording:
            _add(self._waiting, shapes, batch, _MAX_WAITING)
        return actions, memory

    def forget(self) -> None:
        self._graphs.clear()

    def _record(self, shapes: Any, earlier: Any, batch: Any, wanted: Tensor) -> None:
        """On the earlier batch, so that a replay of this one shows whether the graph reads its inputs."""
        try:
            graph = Graph(lambda seen: self._predict(seen, None)[0], (earlier,))
            error, size = to_floats([x.astype("float32").square().sum() for x in (graph((batch,)) - wanted, wanted)])
            if not error <= _TOLERANCE**2 * size:
                raise ValueError("a replay differs from an ordinary pass")
        except UserError:
            raise
        except Exception as failure:  # Paddle raises many kinds
            logging.getLogger(__name__).warning(f"No more CUDA graphs are recorded: {one_line(failure)}.")
            self._is_recording = False
            self._waiting.clear()
            return
        _add(self._graphs, shapes, graph, MAX_GRAPHS)


def _add(entries: collections.OrderedDict, key: Any, value: Any, most: int) -> None:
    entries[key] = value
    if len(entries) > most:
        entries.popitem(last=False)
