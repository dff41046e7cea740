"""How states and actions are brought to a network's range, by our arithmetic or by another project's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from typing_extensions import Self

Scaling = Literal["q99", "min_max", "mean_std", "scale", "identity"]
# The two statistics that each scaling reads. `identity` reads none.
READS = {"q99": ("q01", "q99"), "min_max": ("min", "max"), "mean_std": ("mean", "std"), "scale": ("min", "max")}

Ends = tuple[np.ndarray, np.ndarray]  # of each column's range


@dataclass(frozen=True)
class Scale:
    """(x - centre) / spread, in float64, for each column and perhaps each step. A shorter chunk uses the first steps.

    A column whose spread is 0 never moved in training. The network sees 0 there, and the robot gets the centre.
    """

    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def identity(cls, shape: int | tuple[int, ...]) -> Self:
        return cls(np.zeros(shape), np.ones(shape))

    @classmethod
    def of(cls, first: np.ndarray, second: np.ndarray, mode: Scaling) -> Self:
        """From the two statistics that the mode reads."""
        if mode == "mean_std":
            return cls(first, second)
        if mode == "scale":
            return cls(np.zeros_like(first), np.maximum(np.abs(first), np.abs(second)))
        return cls((first + second) / 2, (second - first) / 2)

    @property
    def ends(self) -> Ends:
        """The values that become -1 and 1."""
        return self.centre - self.spread, self.centre + self.spread

    def replacing(self, columns: Any, other: Self) -> Self:
        """With `other`'s scaling where the mask `columns` is set."""
        return type(self)(np.where(columns, other.centre, self.centre), np.where(columns, other.spread, self.spread))

    def _for_steps(self, steps: int) -> list[np.ndarray]:
        return [part[:steps] if part.ndim == 2 else part for part in (self.centre, self.spread)]

    def forward(self, values: np.ndarray) -> np.ndarray:
        centre, spread = self._for_steps(len(values))
        return ((values - centre) / np.where(spread == 0, np.inf, spread)).astype(np.float32)

    def backward(self, values: np.ndarray) -> np.ndarray:
        centre, spread = self._for_steps(len(values))
        return (values * spread + centre).astype(np.float32)


@dataclass(frozen=True)
class Normalizer:
    """A project's arithmetic, from statistics to scales. A column with no deviation passes through unchanged."""

    std_epsilon: float = 0.0
    range_epsilon: float = 0.0
    # Which ranges the project takes for empty, and the ends that it gives those instead.
    is_empty: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.equal
    ends_of_empty: Callable[[np.ndarray, np.ndarray], tuple[Any, Any]] | None = None

    def scale(self, first: np.ndarray, second: np.ndarray, mode: Scaling) -> Scale:
        if mode == "mean_std":
            std = second + self.std_epsilon
            return Scale(first, std).replacing(std == 0, Scale.identity(std.shape))
        ends = np.array([first, second + self.range_epsilon])
        if self.ends_of_empty:
            ends = np.where(self.is_empty(first, second), self.ends_of_empty(first, second), ends)
        return Scale.of(ends[0], ends[1], mode)
