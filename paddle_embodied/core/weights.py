"""How a model's tensors are named and shaped in its authors' files."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class LazyTensor:
    """A float32 tensor that is read only when it is written out."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "LazyTensor":
        return cls(array.shape, lambda: array)


@dataclass(frozen=True)
class Upstream:
    """One of our tensors, as it is stored upstream: transposed if `transpose`, then reshaped to `shape`.

    `axes` gives the order in which ours lie there, where that is not simply the reverse.
    """

    names: tuple[str, ...]  # the first is written; any is read
    shape: tuple[int, ...]
    transpose: bool = False
    axes: tuple[int, ...] = ()

    def _order(self, count: int) -> Sequence[int]:
        return self.axes or range(count)[:: -1 if self.transpose else 1]

    def to_ours(self, array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        order = self._order(len(shape))
        return array.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))

    def from_ours(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array.transpose(self._order(array.ndim))).reshape(self.shape)


@dataclass(frozen=True)
class Derived:
    """How a tensor starts from another, when a base model's file lacks the whole part that it belongs to."""

    source: str  # our name of the other tensor
    convert: Callable[[np.ndarray, tuple[int, ...]], np.ndarray]  # the source and the wanted shape, both as upstream


@dataclass(frozen=True)
class WeightMap:
    """Every tensor on either side is accounted for; anything else in or absent from a file is an error."""

    tensors: Mapping[str, Upstream]  # by our name
    ignored: tuple[str, ...] = ()  # regular expressions for upstream tensors that we have no use for
    optional: tuple[str, ...] = ()  # the same for tensors of ours that may start fresh, which is reported
    tied: Mapping[str, str] = field(default_factory=dict)  # upstream name -> the upstream tensor exported under it too
    unused: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # upstream name -> shape; exported as zeros
    alternatives: Mapping[str, Upstream] = field(default_factory=dict)  # by our name; read if present, never written
    derived: Mapping[str, Derived] = field(default_factory=dict)  # by our name; for a file that has none of them

    def is_ignored(self, name: str) -> bool:
        return name in self.tied or name in self.unused or any(re.fullmatch(item, name) for item in self.ignored)

    def is_optional(self, name: str) -> bool:
        return any(re.fullmatch(item, name) for item in self.optional)
