"""Steps that treat the named groups of a state or action differently: choosing, relative poses, scaling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.statistics import Summary
from paddle_embodied.transforms.rotations import matrix_from_6d, matrix_to_6d
from paddle_embodied.transforms.vectors import Affine, Scaling

POSE_WIDTH = 9


@dataclass(frozen=True)
class ChooseColumns(Transform):
    """Keeps some columns, in the given order, after the steps `first` have seen them all.

    Predictions come back with the kept columns alone, in the dataset's order: nothing is made up for the others.
    """

    state: tuple[int, ...]
    actions: tuple[int, ...]
    first: tuple[Transform, ...] = ()  # they change actions, and no state

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        for step in self.first:
            sample = step.apply(sample, rng)
        return sample.replace(
            state=None if sample.state is None else sample.state[:, list(self.state)],
            actions=None if sample.actions is None else sample.actions[:, list(self.actions)],
        )

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        restored = np.zeros((len(actions), max(self.actions) + 1), actions.dtype)
        restored[:, list(self.actions)] = actions
        for step in reversed(self.first):
            restored = step.invert(restored, seen)
        return restored[:, sorted(self.actions)]


@dataclass(frozen=True)
class RelativePose(Transform):
    """An end-effector pose, as seen from the present one. A pose is x, y, z and the first two rows of a rotation."""

    action_start: int
    state_start: int

    def _moved(self, actions: np.ndarray, sample: Sample, into_frame: bool) -> np.ndarray:
        assert sample.state is not None
        columns = slice(self.action_start, self.action_start + POSE_WIDTH)
        origin, frame = _split_pose(sample.state[0, self.state_start : self.state_start + POSE_WIDTH])
        positions, turns = _split_pose(actions[:, columns])
        if into_frame:
            positions, turns = (positions - origin) @ frame, frame.T @ turns
        else:
            positions, turns = positions @ frame.T + origin, frame @ turns
        moved = actions.copy()
        moved[:, columns] = np.concatenate([positions, matrix_to_6d(turns.swapaxes(-1, -2), interleaved=False)], 1)
        return moved

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample if sample.actions is None else sample.replace(actions=self._moved(sample.actions, sample, True))

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return self._moved(actions, seen, False)


def _split_pose(pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pose = pose.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        rotation = matrix_from_6d(pose[..., 3:], interleaved=False).swapaxes(-1, -2)
    require(np.isfinite(rotation).all(), "A pose's last six numbers must be two rows of a rotation, not zeros.")
    return pose[..., :3], rotation


@dataclass(frozen=True)
class ColumnScaling:
    """An `Affine` whose columns follow different rules. `bounded` marks those scaled by a range."""

    affine: Affine
    bounded: np.ndarray

    @classmethod
    def fit(cls, summary: Summary, mode: Scaling, mean_std: Sequence[int]) -> Self:
        whole = cls(Affine.fit(summary, mode), np.ones(summary.mean.shape[-1], bool))
        return whole.with_columns(mean_std, cls(Affine.fit(summary, "mean_std"), ~whole.bounded))

    def with_columns(self, columns: Sequence[int], other: Self) -> Self:
        taken = np.isin(np.arange(len(self.bounded)), columns)
        figures = {name: np.where(taken, getattr(other.affine, name), own) for name, own in vars(self.affine).items()}
        return type(self)(Affine(**figures), np.where(taken, other.bounded, self.bounded))

    def clipped(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.bounded, np.clip(values, -1, 1), values)


@dataclass(frozen=True)
class ScaleGroups(Transform):
    """Scales and clips to -1..1. Each range of state columns in `angles` becomes its sines, then its cosines."""

    state: ColumnScaling | None
    actions: ColumnScaling
    angles: tuple[tuple[int, int], ...] = ()

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        if sample.state is not None and self.state is not None:
            state = self.state.clipped(self.state.affine.forward(sample.state))
            for start, end in sorted(self.angles, reverse=True):
                radians = sample.state[:, start:end]
                state = np.concatenate([state[:, :start], np.sin(radians), np.cos(radians), state[:, end:]], axis=1)
            sample = sample.replace(state=state)
        if sample.actions is not None:  # GR00T clips every target, even those scaled by mean and deviation
            sample = sample.replace(actions=np.clip(self.actions.affine.forward(sample.actions), -1, 1))
        return sample

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return self.actions.affine.backward(self.actions.clipped(actions))
