"""The one chain of transforms that training and serving share."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from paddle_embodied.core.config import Augmentation
from paddle_embodied.core.model import Model
from paddle_embodied.core.sample import Robot, Sample, Transform
from paddle_embodied.robots.statistics import Statistics
from paddle_embodied.transforms.augmentation import augmented
from paddle_embodied.transforms.images import Resize


class Pipeline:
    """For each embodiment: resize, then the family's action transforms, then the rest of its transforms."""

    def __init__(
        self,
        family: Model,
        statistics: Statistics,
        last_steps: Sequence[Transform] = (),
        augmentation: Augmentation | None = None,
    ) -> None:
        self.family, self.statistics, self.last_steps = family, statistics, last_steps
        self.augmentation = augmentation or Augmentation()
        self.steps = {name: self._steps_of(robot) for name, robot in family.robots.items()}

    def _steps_of(self, robot: Robot) -> list[Transform]:
        episodes = self.family.episodes
        sizes = {camera: size for camera in robot.cameras if (size := episodes.resize(robot, camera))}
        own = [*episodes.action_transforms(robot), *episodes.transforms(robot, self.statistics)]
        return [Resize(sizes), *augmented(own, self.augmentation), *self.last_steps]

    def _steps_for(self, sample: Sample) -> list[Transform]:
        robot = self.family.robots.get(sample.embodiment)
        if robot is None:  # a conversation
            return []
        sizes = robot.cameras | {camera: frames.shape[1:3] for camera, frames in sample.images.items()}
        if robot.takes_any_size and sizes != robot.cameras:
            return self._steps_of(dataclasses.replace(robot, cameras=sizes))  # type: ignore[arg-type]
        return self.steps[sample.embodiment]

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> tuple[Sample, "InverseTransform"]:
        """The model's input, and the function that takes its predicted actions back to robot units."""
        trail = []
        for step in self._steps_for(sample):
            trail.append((step, sample))
            sample = step.apply(sample, rng)
        return sample, InverseTransform(trail)


@dataclasses.dataclass(frozen=True)
class InverseTransform:
    """Each step with the sample that it was given, since a relative action depends on that sample's state."""

    trail: Sequence[tuple[Transform, Sample]]

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        """From the model's units to the robot's."""
        for step, seen in reversed(self.trail):
            actions = step.invert(actions, seen)
        return actions

    def to_model_units(self, actions: np.ndarray) -> np.ndarray:
        """`actions` is a whole chunk in the robot's units."""
        for step, seen in self.trail:
            actions = step.to_model_units(actions, seen)
        return actions
