"""Summaries of states and actions, with the scales that a network has learnt. They travel with a checkpoint."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.core.errors import require
from paddle_embodied.robots.scaling import READS, Normalizer, Scale, Scaling

NAMES = ("mean", "std", "min", "max", "q01", "q99")
EQUAL_QUANTILES = 1e-3  # of the half range. A smaller spread would blow up the few moves of a gripper


@dataclass(frozen=True)
class Summary:
    """Float64 statistics of each column. One that another project's files lack is NaN."""

    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    q01: np.ndarray
    q99: np.ndarray
    # By mode, once weights have been trained with these statistics. A later change of our rules cannot move them.
    scales: Mapping[str, Scale] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        rows = np.asarray(rows, np.float64)
        q01, q99 = np.quantile(rows, [0.01, 0.99], axis=0)
        return cls(rows.mean(0), rows.std(0), rows.min(0), rows.max(0), q01, q99)

    @classmethod
    def unknown(cls, width: int) -> Self:
        """For a policy that scales nothing, and so comes with no statistics."""
        return cls.from_json({name: [None] * width for name in NAMES})

    @classmethod
    def published(cls, stored: Any, normalizer: Normalizer, where: str, needed: Sequence[str] = ()) -> Self:
        """From another project's lists by name, with the scales that its `normalizer` makes of them."""
        require(isinstance(stored, Mapping), f"{where} must give lists of numbers by name, such as `mean`.")
        for name in needed:
            require(name in stored, f"{where} lack `{name}`.")
        try:
            names = [name for name in NAMES if name in stored]
            table = np.array([stored[name] for name in names], np.float64)
        except (TypeError, ValueError):
            table = np.zeros(0)
        require(table.ndim > 1 and np.isfinite(table).all(), f"{where} must be lists of finite numbers, of one length.")
        known = dict(zip(names, table, strict=True))
        modes: Any = [mode for mode, pair in READS.items() if set(pair) <= set(known)]
        scales = {mode: normalizer.scale(known[READS[mode][0]], known[READS[mode][1]], mode) for mode in modes}
        return cls(**{name: known.get(name, np.full(table.shape[1:], np.nan)) for name in NAMES}, scales=scales)

    @property
    def by_name(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in NAMES}

    @property
    def width(self) -> int:
        return self.mean.shape[-1]

    def is_padded_from(self, width: int) -> bool:
        """Whether it is of exactly so many columns, or else has figures up to there and zeros afterwards."""
        in_use = np.flatnonzero((self.mean != 0) | (self.std != 0))
        return self.width == width or in_use[-1:].tolist() == [width - 1]

    def columns(self, chosen: Any) -> Self:
        """Of some columns, given as a slice or a list."""
        scales = {mode: Scale(own.centre[..., chosen], own.spread[..., chosen]) for mode, own in self.scales.items()}
        return type(self)(**{name: values[..., chosen] for name, values in self.by_name.items()}, scales=scales)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Side by side. It keeps the scales that all of them have."""
        scales = {
            mode: Scale(
                *(np.concatenate([vars(part.scales[mode])[key] for part in parts]) for key in ("centre", "spread"))
            )
            for mode in parts[0].scales
            if all(mode in part.scales for part in parts)
        }
        return cls(**{name: np.concatenate([part.by_name[name] for part in parts]) for name in NAMES}, scales=scales)

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest values. Where those are not known, the quantiles or five deviations stand in."""
        for low, high in ((self.min, self.max), (self.q01, self.q99)):
            if np.isfinite(low + high).all():
                return low, high
        return self.mean - 5 * self.std, self.mean + 5 * self.std

    @property
    def flat(self) -> np.ndarray:
        """True where a column moves no more than float32 rounding does."""
        return self.max - self.min <= 1e-7 + 4e-7 * np.abs(self.mean)

    def _has(self, mode: str) -> bool:
        return all(np.isfinite(getattr(self, name)).all() for name in READS[mode])

    def scale(self, mode: Scaling) -> Scale:
        """The one that was learnt, or else ours."""
        if mode in self.scales:
            return self.scales[mode]
        if mode == "identity":
            return Scale.identity(self.mean.shape)
        require(
            self._has(mode),
            f"The checkpoint lacks the statistics for '{mode}' scaling. Keep its own scaling, or recompute them with "
            "--statistics data.",
        )
        usual, half_range = Scale.of(*(getattr(self, name) for name in READS[mode]), mode), (self.max - self.min) / 2  # type: ignore[call-arg]
        scale = usual.replacing(usual.spread < EQUAL_QUANTILES * half_range, Scale(usual.centre, half_range))
        return scale.replacing(self.flat, Scale(self.mean, np.zeros_like(self.mean)))

    def with_scales(self) -> Self:
        """As a checkpoint stores it."""
        modes: Any = filter(self._has, READS)
        return dataclasses.replace(self, scales={mode: self.scale(mode) for mode in modes} | dict(self.scales))

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        scales = {mode: Scale(*np.array(pair, np.float64)) for mode, pair in values.get("scales", {}).items()}
        return cls(**{name: np.asarray(values[name], np.float64) for name in NAMES}, scales=scales)

    def to_json(self) -> dict[str, Any]:
        lists = {name: np.where(np.isnan(value), None, value).tolist() for name, value in self.by_name.items()}  # type: ignore[call-overload]
        return lists | {"scales": {mode: [s.centre.tolist(), s.spread.tolist()] for mode, s in self.scales.items()}}


Summaries = Mapping[str, Summary]  # "state" [D], "action" [D] and, after an action transform, "action_by_step" [A, D]
Statistics = Mapping[str, Summaries]  # by embodiment


def summaries_to_json(summaries: Summaries) -> dict[str, Any]:
    return {kind: summary.to_json() for kind, summary in summaries.items()}


def summaries_from_json(values: Mapping[str, Any]) -> dict[str, Summary]:
    return {kind: Summary.from_json(own) for kind, own in values.items()}
