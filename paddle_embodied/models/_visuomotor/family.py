"""The hooks that ACT and Diffusion Policy share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.family import Family
from paddle_embodied.core.sample import Robot, Sample
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._visuomotor.config import Size, VisuomotorConfig, VisuomotorRobot
from paddle_embodied.robots.scaling import Scale

Config = TypeVar("Config", bound=VisuomotorConfig)


class VisuomotorFamily(Family[Config]):
    robot_config_class = VisuomotorRobot
    reads_text = False

    @property
    def robot(self) -> Robot:
        """The network is built for this one. All others are like it. Its state is as wide as the network's."""
        return dataclasses.replace(next(iter(self.robots.values())), state_dim=self.width("state"))

    @property
    def environment_dims(self) -> int:
        return self.configs[self.robot.embodiment].environment_dims

    def check(self) -> None:
        shapes = {
            (
                self.width_of(self.embodiments[name], "state"),
                self.configs[name].environment_dims,
                robot.action_dim,
                *self.view_sizes(robot),
            )
            for name, robot in self.robots.items()
        }
        require(
            len(shapes) == 1,
            f"{self.config.model_type} is built for one robot's widths and cameras, and those of {brief(self.robots)} "
            "differ. Train a policy for each.",
        )

    @property
    def backbone_source(self) -> str | None:
        source, name = self.config.resnet_weights, self.config.resnet.name
        if source == "random" or not self.robot.cameras:
            return None
        require(
            name or source != "imagenet",
            "There are no ImageNet weights for this model.resnet. Set model.resnet_weights=random, or name a file.",
        )
        return f"timm/{name}.tv_in1k" if source == "imagenet" else source  # torchvision's, which LeRobot starts from

    def backbone_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.backbones.resnet import imagenet_map

        return imagenet_map(policy)

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str]:
        return *(self.config.image_size or robot.cameras[camera]), "bilinear_antialias"

    def cameras(self, robot: Robot) -> Sequence[str]:
        """Those that the network looks at."""
        return list(robot.cameras)

    def view_sizes(self, robot: Robot) -> list[Size]:
        """Of each camera's frames, as the ResNet gets them."""
        return [self.resize(robot, camera)[:2] for camera in self.cameras(robot)]

    def views(self, samples: Sequence[Sample], frames: int = 1) -> tuple[np.ndarray, ...]:
        """For each camera, scaled pixels [samples * frames, height, width, 3]. An absent camera's are zeros."""
        views = [np.zeros((len(samples), frames, *size, 3), np.float32) for size in self.view_sizes(self.robot)]
        for row, sample in enumerate(samples if views else ()):
            robot = self.robots[sample.embodiment]
            scales = self.configs[sample.embodiment].pixel_scales(robot)
            for camera, view in zip(self.cameras(robot), views, strict=True):
                if camera in sample.images:
                    _scale_into(view[row], sample.images[camera], scales[camera])
        return tuple(view.reshape(-1, *view.shape[2:]) for view in views)

    def states(self, samples: Sequence[Sample]) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The robot's own columns and the environment's, each [samples, steps, width], or None if there are none."""
        if not self.robot.state_dim:
            return None, None
        joined = np.array([sample.state for sample in samples], np.float32)
        parts = np.split(joined, [self.robot.state_dim - self.environment_dims], axis=2)
        own, environment = (np.ascontiguousarray(part) if part.size else None for part in parts)
        return own, environment


def _scale_into(target: np.ndarray, frames: np.ndarray, scale: Scale) -> None:
    """By whole lines of pixels, since NumPy is slow along an axis of three."""
    columns = frames.shape[2]
    lines = target.reshape(-1, 3 * columns)
    np.subtract(frames.reshape(lines.shape), np.tile(255 * scale.centre, columns), out=lines)
    lines *= np.tile(1 / (255 * scale.spread), columns)
