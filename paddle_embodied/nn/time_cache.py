"""Keeps what a network computes from the time and its weights alone, since every chunk visits the same times."""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.trees import leaves
from paddle_embodied.ops.arrays import constant, to_tensor
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.cpu.blocks import KEPT_RESULTS, Untraceable, unchanging_layers
from paddle_embodied.ops.precision import KEPT_CASTS

MAX_TIMES = 512  # distinct inputs. None is dropped to make room, because a recorded graph may read it
Result = TypeVar("Result")


class TimeCache:
    """For one policy that acts."""

    def __init__(self) -> None:
        self.inputs: dict[tuple, Tensor] = {}

    @paddle.no_grad()
    def drop_if_stale(self) -> bool:
        """Paddle does not tell when a weight is written to. So one result of each layer is computed again."""
        checked: dict[Any, tuple[Any, Any]] = {}
        sources = list(self.inputs.values())
        for source in sources:
            for compute, result in list(vars(source).get(KEPT_RESULTS, {}).items()):
                if compute not in checked:
                    checked[compute] = result, compute(source)
                    sources += leaves(result, Tensor)
        if not checked:
            return False
        old, new = (_joined(results) for results in zip(*checked.values(), strict=True))
        if old.shape == new.shape and paddle.equal_all(old, new):
            return False
        self.inputs.clear()
        return True

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with unchanging_layers():
                yield
        finally:
            _current.reset(token)


def _joined(results: Sequence[Any]) -> Tensor:
    by_type = collections.defaultdict(list)
    for tensor in leaves(results, Tensor):
        by_type[tensor.dtype].append(tensor.flatten())
    return paddle.concat([paddle.concat(tensors).astype("float32") for tensors in by_type.values()])


_current: contextvars.ContextVar[TimeCache | None] = contextvars.ContextVar("time_cache", default=None)


def time_input(features: np.ndarray) -> Tensor:
    """As a tensor. While a cache is in use, equal features give the same one, whose results are `kept`."""
    cache = _current.get()
    if cache is None:
        return to_tensor(features)
    key = features.shape, features.tobytes()
    if key not in cache.inputs:
        if len(cache.inputs) == MAX_TIMES:
            return constant(features)
        cache.inputs[key] = recurring(to_tensor(features))
    return cache.inputs[key]


def recurring(tree: Result) -> Result:
    """Says that these tensors will be read again, unchanged. Nothing is kept while autograd records."""
    if paddle.is_grad_enabled():
        return tree
    for tensor in leaves(tree, Tensor):
        vars(tensor).setdefault(KEPT_RESULTS, {})
        vars(tensor).setdefault(KEPT_CASTS, {})
    return tree


def kept(compute: Callable[[Tensor], Result], source: Tensor) -> Result:
    """`compute(source)`, once for a recurring source. `compute` is a layer's method."""
    results: dict[Any, Result] | None = vars(source).get(KEPT_RESULTS)
    if native.is_tracing() and compute not in (results or ()):
        raise Untraceable  # a stack is joined once its blocks have kept their results
    if results is None:
        return compute(source)
    if compute not in results:
        results[compute] = recurring(compute(source))
    return results[compute]
