"""Pushing an object across a table, as the object sees it. Points of the plane are complex numbers here.

How a push turns an object does not depend on where it lies, so in its frame all demonstrations teach the same thing.
"""

from dataclasses import dataclass

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Robot, Sample, Transform
from paddle_embodied.core.settings import setting

STATE_WIDTH = 15


@dataclass(frozen=True)
class Pushing(Transform):
    """The state is the pusher's x and y, and the object's x, y and angle. Actions are the pusher's targets."""

    goal: tuple[float, float, float] = setting((0.0, 0.0, 0.0), "The x, y and angle that the object should reach.")
    near: tuple[float, float] = setting((1.0, 0.15), "Errors up to this distance and angle are also shown enlarged.")
    strictness: float = setting(
        1.0, "When serving, that close-up is this many times larger, so it pushes on where people stopped.", least=0
    )
    mirror: bool = setting(False, "Flip half of the training samples. The object must be symmetric about its y axis.")

    def __post_init__(self) -> None:
        require(min(self.near) > 0, "model.pushing.near must be a distance and an angle above 0.")

    def check(self, robot: Robot) -> None:
        require(
            (robot.state_dim, robot.action_dim) == (5, 2),
            "model.pushing needs a state of the pusher's x and y and the object's x, y and angle, and 2 actions. "
            f"'{robot.embodiment}' has {robot.state_dim} and {robot.action_dim}.",
        )
        require(not (self.mirror and robot.cameras), "model.pushing.mirror cannot flip frames. Set data.cameras=[].")

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        """A step's state becomes the pusher and the goal in the object's frame, their change, and the close-up."""
        assert sample.state is not None
        state, is_flipped = sample.state.astype(np.float64), self.mirror and rng is not None and rng.random() < 0.5
        pusher, place, into_frame = _points(state[:, :2]), _points(state[:, 2:4]), np.exp(-1j * state[:, 4:])
        # The goal's y axis stands for its angle, since a flip leaves that axis where it is.
        seen = np.hstack(
            [pusher - place, complex(*self.goal[:2]) - place, np.full_like(place, 1j * np.exp(1j * self.goal[2]))]
        )
        seen = _flipped(seen * into_frame, is_flipped)
        pose = seen.view(np.float64)
        errors = np.hstack([pose[:, 2:4] / self.near[0], np.angle(seen[:, 2:] / 1j) / self.near[1]])
        errors *= 1 if sample.has_targets else self.strictness
        features = np.hstack([pose, pose - np.vstack([pose[:1], pose[:-1]]), np.tanh(errors)], dtype=np.float32)
        if not sample.has_targets:
            return sample.replace(state=features)
        moves = (_points(sample.targets) - pusher[sample.present_row]) * into_frame[sample.present_row]
        return sample.replace(state=features, actions=_flipped(moves, is_flipped).view(np.float64).astype(np.float32))

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        x, y, _, _, angle = seen.present_state.tolist()
        return (_points(actions) * np.exp(1j * angle) + complex(x, y)).view(np.float64)


def _points(pairs: np.ndarray) -> np.ndarray:
    """[N, 2] to [N, 1]."""
    return np.ascontiguousarray(pairs, np.float64).view(np.complex128)


def _flipped(points: np.ndarray, is_flipped: bool) -> np.ndarray:
    return -points.conj() if is_flipped else points
