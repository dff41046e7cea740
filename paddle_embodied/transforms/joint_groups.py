"""Steps that treat the named groups of a state or action differently: choosing, relative poses, angles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.transforms.rotations import matrix_from_6d, matrix_to_6d

POSE_WIDTH = 9


@dataclass(frozen=True)
class ChooseColumns(Transform):
    """Keeps some columns of the state and the actions, in the given order.

    Predictions have only the kept columns, in the dataset's order.
    """

    state: tuple[int, ...]
    actions: tuple[int, ...]
    first: tuple[Transform, ...] = ()  # run before, on all the columns. They may change only the actions

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        for step in self.first:
            sample = step.apply(sample, rng)
        return super().apply(sample, rng)

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample if sample.state is None else sample.replace(state=sample.state[:, list(self.state)])

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample.replace(actions=sample.targets[:, list(self.actions)])

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        restored = np.zeros((len(actions), max(self.actions) + 1), actions.dtype)
        restored[:, list(self.actions)] = actions
        for step in reversed(self.first):
            restored = step.invert(restored, seen)
        return restored[:, sorted(self.actions)]

    def offset_pairs(self) -> Sequence[tuple[int, int]]:
        return [pair for step in self.first for pair in step.offset_pairs()]

    def to_model_units(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        all_columns = np.zeros((len(actions), max(self.actions) + 1), actions.dtype)
        all_columns[:, sorted(self.actions)] = actions
        return super().to_model_units(all_columns, seen)


@dataclass(frozen=True)
class RelativePose(Transform):
    """An end-effector pose, as seen from the present one. A pose is x, y, z and the first two rows of a rotation."""

    action_start: int
    state_start: int

    def offset_pairs(self) -> Sequence[tuple[int, int]]:
        return [(self.action_start + axis, self.state_start + axis) for axis in range(3)]

    def _moved(self, actions: np.ndarray, sample: Sample, into_frame: bool) -> np.ndarray:
        columns = slice(self.action_start, self.action_start + POSE_WIDTH)
        origin, frame = _split_pose(sample.present_state[self.state_start : self.state_start + POSE_WIDTH])
        positions, turns = _split_pose(actions[:, columns])
        if into_frame:
            positions, turns = (positions - origin) @ frame, frame.T @ turns
        else:
            positions, turns = positions @ frame.T + origin, frame @ turns
        moved = actions.copy()
        moved[:, columns] = np.concatenate([positions, matrix_to_6d(turns.swapaxes(-1, -2), interleaved=False)], 1)
        return moved

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample.replace(actions=self._moved(sample.targets, sample, into_frame=True))

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return self._moved(actions, seen, into_frame=False)


def _split_pose(pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pose = pose.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        rotation = matrix_from_6d(pose[..., 3:], interleaved=False).swapaxes(-1, -2)
    require(np.isfinite(rotation).all(), "A pose's last six numbers must be two rows of a rotation, not zeros.")
    return pose[..., :3], rotation


@dataclass(frozen=True)
class SinesAndCosines(Transform):
    """Each range of state columns in `angles` becomes its sines, then its cosines."""

    angles: tuple[tuple[int, int], ...]

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        assert sample.state is not None
        state = sample.state
        for start, end in sorted(self.angles, reverse=True):
            radians = state[:, start:end]
            state = np.concatenate([state[:, :start], np.sin(radians), np.cos(radians), state[:, end:]], axis=1)
        return sample.replace(state=state)
