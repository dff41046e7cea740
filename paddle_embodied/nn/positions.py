"""Rotary angles and sinusoids. They are made on the host, where a batch's layout is known."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self


def frequencies(count: int, base: float) -> np.ndarray:
    """base ** (-i / count) for i below `count`."""
    return base ** (-np.arange(count) / count)


@dataclass(frozen=True)
class Angles:
    """Cosines and sines, [tokens, head size / 2]. Arrays in a batch, and so tensors in a policy."""

    cos: Any
    sin: Any

    @classmethod
    def of(cls, radians: np.ndarray) -> Self:
        return cls(np.cos(radians).astype(np.float32), np.sin(radians).astype(np.float32))

    @classmethod
    def at(cls, positions: np.ndarray, head_size: int, base: float = 10_000.0) -> Self:
        return cls.of(np.outer(positions, frequencies(head_size // 2, base)))


def time_features(time: np.ndarray, width: int) -> np.ndarray:
    """π0's, for times from 0 to 1: periods from 0.004 to 4."""
    return sinusoid(time, _time_rates(width // 2))


@functools.cache
def _time_rates(count: int) -> np.ndarray:
    return 2 * np.pi / np.geomspace(4e-3, 4.0, count)


def sinusoid(values: np.ndarray, rates: np.ndarray, cos_first: bool = False) -> np.ndarray:
    """[len(values), 2 * len(rates)]: all sines then all cosines, or the other way round."""
    angles = Angles.of(np.outer(values, rates))
    return np.concatenate([angles.cos, angles.sin] if cos_first else [angles.sin, angles.cos], axis=1)
