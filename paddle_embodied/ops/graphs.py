"""CUDA graphs: kernels that are recorded once, and launched again with one call."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.device.cuda import graphs

from paddle_embodied.core.errors import UserError, one_line
from paddle_embodied.core.ranges import Ranges, Slots
from paddle_embodied.core.trees import leaves, map_leaves
from paddle_embodied.ops import internals
from paddle_embodied.ops.arrays import keeping_constants
from paddle_embodied.ops.gpu.attention import MaskedRanges


def shapes_of(tree: Any) -> Any:
    """Equal for batches that run the same kernels on the same shapes."""
    if isinstance(tree, Tensor):
        return tuple(tree.shape), tree.dtype
    if isinstance(tree, np.ndarray):
        return tree.tobytes()
    if isinstance(tree, MaskedRanges):
        return tree.queries, tree.keys
    if isinstance(tree, Ranges):
        return tree.spans
    if isinstance(tree, Slots) or dataclasses.is_dataclass(tree):
        tree = vars(tree)
    if isinstance(tree, Mapping):
        tree = list(tree.items())
    return tuple(map(shapes_of, tree)) if isinstance(tree, list | tuple) else tree


def record(work: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
    """What `work` returns, and a function that runs its kernels again on the same memory."""
    graph = graphs.CUDAGraph(paddle.empty([1]).place)  # unset, it is GPU 0 unless a launcher chose another
    graph.capture_begin()
    try:
        result = work()
    except Exception as cause:
        try:
            graph.capture_end()
        except Exception:  # Paddle then stays in its recording mode, so there is nothing to fall back on
            raise UserError(
                f"A CUDA graph could not be recorded ({one_line(cause)}). Leave --cuda-graphs out."
            ) from None
        raise
    graph.capture_end()
    return result, graph.replay


class Graph:
    """`work(*inputs)`, recorded on copies of the inputs. A call takes other inputs of the same shapes."""

    def __init__(self, work: Callable[..., Any], inputs: tuple) -> None:
        self.inputs = map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else x, inputs)
        work(*self.inputs)  # so that every constant is on the device
        with keeping_constants() as self.constants:
            self.outputs, self.replay = record(lambda: work(*self.inputs))

    def __call__(self, inputs: tuple) -> Any:
        for target, source in zip(leaves(self.inputs, Tensor), leaves(inputs, Tensor), strict=True):
            internals.copy_into(target, source)
        self.replay()
        return self.outputs  # which the next replay overwrites
