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

    def view_sizes(self, robot: Robot) -> list[Size]:
        """Of each camera's frames, as the ResNet gets them."""
        return [self.resize(robot, camera)[:2] for camera in robot.cameras]

    def views(self, samples: Sequence[Sample], frames: int = 1) -> tuple[np.ndarray, ...]:
        """For each camera, scaled pixels [samples * frames, height, width, 3]. An absent camera's are zeros."""
        views = [
            np.zeros((len(samples), frames, rows, 3 * columns), np.float32)
            for rows, columns in self.view_sizes(self.robot)
        ]
        for row, sample in enumerate(samples):
            own, cameras = self.configs[sample.embodiment], self.robots[sample.embodiment].cameras
            means, stds = (
                255 * np.resize(np.array(part, np.float32), (len(cameras), 3))
                for part in (own.pixel_mean, own.pixel_std)
            )
            for camera, view, mean, std in zip(cameras, views, means, stds, strict=True):
                if camera in sample.images:  # by whole lines, since NumPy is slow along an axis of three
                    pixels, columns = view[row], view.shape[3] // 3
                    np.subtract(sample.images[camera].reshape(pixels.shape), np.tile(mean, columns), out=pixels)
                    pixels *= np.tile(1 / std, columns)
        return tuple(view.reshape(-1, view.shape[2], view.shape[3] // 3, 3) for view in views)

    def states(self, samples: Sequence[Sample]) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The robot's own columns and the environment's, each [samples, steps, width], or None if there are none."""
        if not self.robot.state_dim:
            return None, None
        joined = np.array([sample.state for sample in samples], np.float32)
        parts = np.split(joined, [self.robot.state_dim - self.environment_dims], axis=2)
        own, environment = (np.ascontiguousarray(part) if part.size else None for part in parts)
        return own, environment
