"""Summaries of states and actions. They travel with a checkpoint."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Summary:
    """Float64 figures for each dimension."""

    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    q01: np.ndarray
    q99: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        rows = np.asarray(rows, np.float64)
        q01, q99 = np.quantile(rows, [0.01, 0.99], axis=0)
        return cls(rows.mean(0), rows.std(0), rows.min(0), rows.max(0), q01, q99)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{field.name: np.asarray(values[field.name], np.float64) for field in dataclasses.fields(cls)})

    def to_json(self) -> dict[str, list]:
        return {name: value.tolist() for name, value in vars(self).items()}

    @property
    def flat(self) -> np.ndarray:
        """True where a dimension moves no more than float32 rounding does."""
        return self.max - self.min <= 1e-7 + 4e-7 * np.abs(self.mean)


# Embodiment -> "state" [D], "action" [D] and, after an action transform, "action_by_step" [A, D].
Statistics = Mapping[str, Mapping[str, Summary]]


def statistics_to_json(statistics: Statistics) -> dict[str, Any]:
    return {robot: {key: summary.to_json() for key, summary in parts.items()} for robot, parts in statistics.items()}


def statistics_from_json(values: Mapping[str, Any]) -> Statistics:
    return {robot: {key: Summary.from_json(item) for key, item in parts.items()} for robot, parts in values.items()}
