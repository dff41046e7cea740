"""Between a robot's actions and LingBot-VA's channels."""

from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.robots.scaling import Scale
from paddle_embodied.robots.statistics import Summary

POSE = 7  # a position, then a quaternion (x, y, z, w)
_CLIP = 1.5


def _product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of quaternions, scaled to unit length. Their signs are kept, because the model has learnt them.

    SciPy's `Rotation` is not used, because it refuses a predicted quaternion of length zero.
    """
    u, a, v, b = first[..., :3], first[..., 3:], second[..., :3], second[..., 3:]  # vector and scalar parts
    product = np.concatenate([a * v + b * u + np.cross(u, v), a * b - (u * v).sum(-1, keepdims=True)], axis=-1)
    return product / np.maximum(np.linalg.norm(product, axis=-1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class RelativePoses(Transform):
    """Poses relative to a clip's first action. When serving, the state at the episode's start stands in for that."""

    starts: tuple[int, ...]

    def _moved(self, actions: np.ndarray, origin: np.ndarray, sign: int) -> np.ndarray:
        moved = actions.copy()
        for start in self.starts:
            position, rotation = slice(start, start + 3), slice(start + 3, start + POSE)
            moved[:, position] += sign * origin[position]
            moved[:, rotation] = _product(origin[rotation] * (sign, sign, sign, 1), actions[:, rotation])
        return moved

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample.replace(actions=self._moved(sample.targets, sample.targets[0], -1))

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return self._moved(actions, seen.extras["first_state"][0], 1)


@dataclass(frozen=True)
class ToChannels(Transform):
    """Scales actions by their quantiles and puts each dimension in its channel. The extra `used` marks those channels.

    No action leads to a clip's first frame, so it gets `leading` actions that are zero in the robot's units.
    """

    scale: Scale
    channels: tuple[int, ...]
    width: int
    leading: int

    @classmethod
    def fit(cls, summary: Summary, poses: tuple[int, ...], channels: tuple[int, ...], width: int, leading: int) -> Self:
        """The quaternions of `poses` are not scaled."""
        scale, is_quaternion = summary.scale("q99"), np.zeros(len(channels), bool)
        for start in poses:
            is_quaternion[start + 3 : start + POSE] = True
        return cls(scale.replacing(is_quaternion, Scale.identity(len(channels))), channels, width, leading)

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        return sample.with_extras(used=np.isin(np.arange(self.width), self.channels).astype(np.float32))

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        actions = np.zeros((self.leading + len(sample.targets), self.width), np.float32)
        scaled = self.scale.forward(np.pad(sample.targets, ((self.leading, 0), (0, 0))))
        actions[:, self.channels] = scaled.clip(-_CLIP, _CLIP)
        return sample.replace(actions=actions)

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return self.scale.backward(actions[:, self.channels])
