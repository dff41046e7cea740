"""A layer's signature is kept until something that it was made from changes. Looking is quicker than describing."""

import contextlib
import contextvars
import functools
import itertools
import operator
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from paddle import nn

from paddle_embodied.ops import internals
from paddle_embodied.ops.cpu.blocks.signatures import Describer, settings_of

_KIND_OF_TENSOR = operator.attrgetter("shape", "dtype", "stop_gradient")


@dataclass(frozen=True, eq=False)
class LayerKind:
    """It is hashed by its identity, where a signature would be walked."""

    signature: tuple


_shared_kind = functools.lru_cache(256)(LayerKind)


class Description:
    """It does not keep its layer alive."""

    def __init__(self, layer: nn.Layer) -> None:
        self.describer = Describer()
        self.kind = _shared_kind(self.describer.layer(layer))
        parts = layer.sublayers()
        self._classes: set[Any] = {type(layer), *map(type, parts)}
        self._tables: list[Any] = [*map(vars, parts), *itertools.chain(*map(internals.tables_of, (layer, *parts)))]
        self._entries, self._state = list(self._present_entries()), self._present_state(layer)

    def _present_entries(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(dict.values, self._tables))

    def _present_state(self, layer: nn.Layer) -> tuple:
        tensors, methods = self.describer.tensors, [kind.forward for kind in self._classes]
        return settings_of(layer), methods, list(map(len, self._tables)), list(map(_KIND_OF_TENSOR, tensors))

    def holds_for(self, layer: nn.Layer) -> bool:
        return (
            all(map(operator.is_, self._present_entries(), self._entries))
            and internals.have_memory(self.describer.tensors)
            and self._present_state(layer) == self._state
        )


_descriptions: weakref.WeakKeyDictionary[nn.Layer, Description] = weakref.WeakKeyDictionary()
_unchanging: contextvars.ContextVar[dict[nn.Layer, Description] | None] = contextvars.ContextVar(
    "unchanging", default=None
)


@contextlib.contextmanager
def unchanging_layers() -> Iterator[None]:
    """A promise that inside this block no layer's weights, settings or hooks change. Each is then looked at once."""
    token = _unchanging.set({})
    try:
        yield
    finally:
        _unchanging.reset(token)


def description_of(layer: nn.Layer) -> Description:
    seen = _unchanging.get()
    if seen is not None and layer in seen:
        return seen[layer]
    description = _descriptions.get(layer)
    if description is None or not description.holds_for(layer):
        description = _descriptions[layer] = Description(layer)
    if seen is not None:
        seen[layer] = description
    return description
