"""`serve --cuda-graphs`: a chunk's whole sampling, with its denoising loop, replayed as one graph."""

import collections
import itertools
import logging
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.core.errors import UserError, one_line
from paddle_embodied.nn.flow_policy import FlowPolicy
from paddle_embodied.ops.arrays import to_floats
from paddle_embodied.ops.graphs import Graph, shapes_of

MAX_GRAPHS = 32  # each holds the memory of one call. The one that was used longest ago makes room
_MAX_WAITING = 64  # shapes that have been seen once, each with its batch
_MAX_LENGTHS = 4  # that are recorded together
_TOLERANCE = 0.02


class ReplayedSampling:
    """Stands for a policy's `predict`. A batch is recorded when its shapes come again."""

    def __init__(self, policy: Any) -> None:
        self._predict = policy.predict
        self._padded = policy.at_shared_lengths if isinstance(policy, FlowPolicy) else lambda batch: iter([batch])
        self._graphs: collections.OrderedDict[Any, Graph] = collections.OrderedDict()
        self._waiting: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._is_recording = True

    def __call__(self, batch: Any, memory: Any = None, **options: Any) -> tuple[Tensor, Any]:
        if options:  # steering and guidance decide on the host what to compute
            return self._predict(batch, memory, **options)
        padded = next(self._padded(batch))
        shapes = shapes_of(padded)
        if shapes in self._graphs:
            self._graphs.move_to_end(shapes)
            return self._graphs[shapes]((padded,)).clone(), None
        actions, memory = self._predict(batch, memory)
        earlier, its_actions = self._waiting.pop(shapes, (None, actions))
        if earlier is not None and not paddle.equal_all(its_actions, actions):  # or a stale graph would pass
            pairs = zip(self._padded(earlier), self._padded(batch), strict=True)
            for pair in itertools.islice(pairs, _MAX_LENGTHS):
                if self._is_recording and shapes_of(pair[1]) not in self._graphs:
                    self._record(*pair, actions, its_actions)
        elif self._is_recording:
            _add(self._waiting, shapes, (batch, actions), _MAX_WAITING)
        return actions, memory

    def forget(self) -> None:
        self._graphs.clear()

    def _record(self, earlier: Any, batch: Any, wanted: Tensor, stale: Tensor) -> None:
        """On the earlier batch, so that a replay of this one shows whether the graph reads its inputs."""
        try:
            graph = Graph(lambda seen: self._predict(seen, None)[0], (earlier,))
            found = graph((batch,))
            error, from_stale, size = to_floats([_squares(x) for x in (found - wanted, found - stale, wanted)])
            if not error <= min(_TOLERANCE**2 * size, from_stale):
                raise ValueError("a replay differs from an ordinary pass")
        except UserError:
            raise
        except Exception as failure:  # Paddle raises many kinds
            logging.getLogger(__name__).warning(f"No more CUDA graphs are recorded: {one_line(failure)}.")
            self._is_recording = False
            self._waiting.clear()
            return
        _add(self._graphs, shapes_of(batch), graph, MAX_GRAPHS)


def _squares(x: Tensor) -> Tensor:
    return x.astype("float32").square().sum()


def _add(entries: collections.OrderedDict, key: Any, value: Any, most: int) -> None:
    entries[key] = value
    if len(entries) > most:
        entries.popitem(last=False)
