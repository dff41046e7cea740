"""Converts between an ALOHA's own joint values and those that π0.5's base model was trained on."""

from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Robot, Sample, Transform

ALOHA_WIDTH = 14  # each arm has six joints and a gripper
# The shoulder and the elbow turn the other way in the model.
# Float64, as in openpi: a closed gripper rests on its 1% quantile, where rounding would change its bin in the prompt.
_SIGNS = np.array([1, -1, -1, 1, 1, 1, 1] * 2, np.float64)
_GRIPPERS = [6, 13]
_FINGER_TRAVEL = (0.01844, 0.058)  # metres, where the robot reports 0 and 1
_HORN_RADIUS, _LINK_LENGTH = 0.022, 0.036  # metres: the crank that moves a finger
_COMMANDED_ANGLES = (-0.6213, 1.491)  # radians, where the robot is sent 0 and 1
_MODEL_ANGLES = (0.5476, 1.6296)  # radians, where the model's state is 0 and 1. Its actions are radians past the first


def _between(share: np.ndarray, ends: tuple[float, float]) -> np.ndarray:
    return ends[0] + share * (ends[1] - ends[0])


def _share_of(value: np.ndarray, ends: tuple[float, float]) -> np.ndarray:
    return (value - ends[0]) / (ends[1] - ends[0])


@dataclass(frozen=True)
class AdaptAloha(Transform):
    @classmethod
    def of(cls, robot: Robot) -> Self:
        require(
            robot.state_dim == robot.action_dim == ALOHA_WIDTH,
            f"model.adapt_to_pi is for an ALOHA, with {ALOHA_WIDTH} state and action dimensions. "
            f"'{robot.embodiment}' has {robot.state_dim} and {robot.action_dim}. Set model.adapt_to_pi=false.",
        )
        return cls()

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        assert sample.state is not None
        state = sample.state * _SIGNS
        finger = _between(state[:, _GRIPPERS], _FINGER_TRAVEL)
        sine = (finger**2 + _HORN_RADIUS**2 - _LINK_LENGTH**2) / (2 * _HORN_RADIUS * finger)  # the law of cosines
        state[:, _GRIPPERS] = _share_of(np.arcsin(np.clip(sine, -1, 1)), _MODEL_ANGLES)
        return sample.replace(state=state)

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        actions = sample.targets * _SIGNS
        actions[:, _GRIPPERS] = _between(actions[:, _GRIPPERS], _COMMANDED_ANGLES) - _MODEL_ANGLES[0]
        return sample.replace(actions=actions)

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        actions = actions * _SIGNS
        actions[:, _GRIPPERS] = _share_of(actions[:, _GRIPPERS] + _MODEL_ANGLES[0], _COMMANDED_ANGLES)
        return actions
