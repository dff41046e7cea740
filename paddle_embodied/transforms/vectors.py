"""Scaling, offsetting and padding states and actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Robot, Sample, Transform
from paddle_embodied.robots.scaling import Scale, Scaling
from paddle_embodied.robots.statistics import Summaries


@dataclass(frozen=True)
class Normalize(Transform):
    """Each limit bounds the size of scaled values. It is one number, or one for each column."""

    state: Scale | None
    actions: Scale
    state_limit: Any = np.inf
    target_limit: Any = np.inf
    prediction_limit: Any = np.inf

    @classmethod
    def fit(cls, summaries: Summaries, mode: Scaling, clip: float | None = None) -> Self:
        state = summaries["state"].scale(mode) if "state" in summaries else None
        return cls(state, summaries["action"].scale(mode), *[np.inf if clip is None else clip] * 3)

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        if sample.state is None or self.state is None:
            return sample
        return sample.replace(state=_clipped(self.state.forward(sample.state), self.state_limit))

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample.replace(actions=_clipped(self.actions.forward(sample.targets), self.target_limit))

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return self.actions.backward(_clipped(actions, self.prediction_limit))


def _clipped(values: np.ndarray, limit: Any) -> np.ndarray:
    return np.clip(values, -limit, limit).astype(values.dtype, copy=False)


@dataclass(frozen=True)
class RelativeActions(Transform):
    """Action dimension `action_dims[i]` becomes an offset from the present value of `state_dims[i]`."""

    action_dims: tuple[int, ...]
    state_dims: tuple[int, ...]

    @classmethod
    def of(cls, dims: tuple[int, ...], robot: Robot) -> Self:
        """For a robot whose state and action start with the same joints."""
        width = min(robot.state_dim, robot.action_dim)
        require(
            all(0 <= dim < width for dim in dims),
            f"Relative action dimensions must be below {width}: '{robot.embodiment}' has {robot.state_dim} state "
            f"and {robot.action_dim} action dimensions.",
        )
        return cls(dims, dims)

    def offset_pairs(self) -> Sequence[tuple[int, int]]:
        return list(zip(self.action_dims, self.state_dims, strict=True))

    def _shifted(self, actions: np.ndarray, sample: Sample, sign: int) -> np.ndarray:
        shifted = actions.copy()
        shifted[:, list(self.action_dims)] += sign * sample.present_state[list(self.state_dims)]
        return shifted

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample.replace(actions=self._shifted(sample.targets, sample, -1))

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return self._shifted(actions, seen, 1)


@dataclass(frozen=True)
class FlipDims(Transform):
    """1 - x, as for a gripper that the model knows the other way round."""

    dims: tuple[int, ...]

    def _flipped(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isin(np.arange(values.shape[1]), self.dims), 1 - values, values)

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample if sample.state is None else sample.replace(state=self._flipped(sample.state))

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample.replace(actions=self._flipped(sample.targets))

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return self._flipped(actions)


@dataclass(frozen=True)
class ToggleGrippers(Transform):
    """Turns predicted grippers from 0 closed and 1 open into LIBERO's commands: 1 closes, and -1 opens."""

    dims: tuple[int, ...]

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        commands = actions.copy()
        commands[:, self.dims] = np.sign(0.5 - actions[:, self.dims])
        return commands

    def to_model_units(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        openness = actions.copy()
        openness[:, self.dims] = (1 - actions[:, self.dims]) / 2
        return openness


def pad_columns(values: np.ndarray, width: int) -> np.ndarray:
    padded = np.zeros((*values.shape[:-1], width), values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded


@dataclass(frozen=True)
class PadActions(Transform):
    """Zeros from the robot's `real` dimensions up to the model's `width`."""

    real: int
    width: int

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample.replace(actions=pad_columns(sample.targets, self.width))

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return actions[:, : self.real]
