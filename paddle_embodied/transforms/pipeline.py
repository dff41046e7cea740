"""The one chain of transforms that training and serving share."""

from collections.abc import Callable

import numpy as np

from paddle_embodied.core.family import Family
from paddle_embodied.core.sample import Sample
from paddle_embodied.core.statistics import Statistics
from paddle_embodied.transforms.images import Resize


class Pipeline:
    """For each embodiment: resize, then the family's action transforms, then the rest of its transforms."""

    def __init__(self, family: Family, statistics: Statistics) -> None:
        self.steps = {}
        for name, robot in family.robots.items():
            sizes = {camera: size for camera in robot.cameras if (size := family.resize(robot, camera))}
            self.steps[name] = [Resize(sizes), *family.action_transforms(robot), *family.transforms(robot, statistics)]

    def apply(
        self, sample: Sample, rng: np.random.Generator | None
    ) -> tuple[Sample, Callable[[np.ndarray], np.ndarray]]:
        """The model's input, and the function that takes its predicted actions back to robot units."""
        trail = []
        for step in self.steps[sample.embodiment] if self.steps else ():
            trail.append((step, sample))
            sample = step.apply(sample, rng)

        def invert(actions: np.ndarray) -> np.ndarray:
            for step, seen in reversed(trail):
                actions = step.invert(actions, seen)
            return actions

        return sample, invert
