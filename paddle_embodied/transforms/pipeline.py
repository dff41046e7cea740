"""The one chain of transforms that training and serving share."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from paddle_embodied.core.config import Augmentation
from paddle_embodied.core.model import Model
from paddle_embodied.core.sample import Robot, Sample, Transform, is_wrist_camera
from paddle_embodied.robots.statistics import Statistics
from paddle_embodied.transforms.images import ColorJitter, Resize
from paddle_embodied.transforms.vectors import Normalize

_NO_CHANGE = {"crop": 1.0, "rotation": 0.0, "brightness": 0.0, "contrast": 0.0, "saturation": 0.0, "hue": 0.0}
_PRESETS = {
    "none": {},
    "openpi": {"crop": 0.95, "rotation": 5.0, "brightness": 0.3, "contrast": 0.4, "saturation": 0.5},
}


@dataclass(frozen=True)
class MoveViews(Transform):
    """Crops and turns each fixed view, alike in all its frames. A wrist view is left alone, because the place of the
    gripper in it never changes."""

    crop: float
    rotation: float

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        if rng is None:
            return sample
        fixed = {name: self._moved(frames, rng) for name, frames in sample.images.items() if not is_wrist_camera(name)}
        return sample.replace(images={**sample.images, **fixed})

    def _moved(self, frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        height, width = frames.shape[1:3]
        middle = np.array([width - 1, height - 1]) / 2
        shift = rng.uniform(-0.5, 0.5, 2) * (1 - self.crop) * (width, height)
        # It takes each pixel of the result to its place in the frame.
        matrix = cv2.getRotationMatrix2D(middle.tolist(), rng.uniform(-self.rotation, self.rotation), self.crop)
        matrix[:, 2] += shift
        flags, border = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
        return np.stack([cv2.warpAffine(one, matrix, (width, height), None, flags, border) for one in frames])


def augmented(steps: Sequence[Transform], settings: Augmentation) -> list[Transform]:
    """A family's steps, with the random ones of `settings` before them. Colours that it sets replace the family's."""
    given = {key: value for key in _NO_CHANGE if (value := getattr(settings, key)) is not None}
    amounts = _PRESETS[settings.preset] | given
    colours = {key: amounts[key] for key in ("brightness", "contrast", "saturation", "hue") if key in amounts}
    crop, rotation = ((_NO_CHANGE | amounts)[key] for key in ("crop", "rotation"))
    added: list[Transform] = [MoveViews(crop, rotation)] if crop < 1 or rotation else []
    if any(colours.values()) and not any(isinstance(step, ColorJitter) for step in steps):
        added.append(dataclasses.replace(ColorJitter(0, 0, 0, 0), **colours))
    return added + [dataclasses.replace(step, **colours) if isinstance(step, ColorJitter) else step for step in steps]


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

    def scaled(self, sample: Sample) -> Sample:
        """Its state and actions in the model's units, but not padded. It needs no images."""
        steps = self.steps[sample.embodiment]
        first = self.family.episodes.action_transforms(self.family.robots[sample.embodiment])
        for step in (*first, *(step for step in steps if isinstance(step, Normalize))):
            sample = step.apply(sample, None)
        return sample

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
