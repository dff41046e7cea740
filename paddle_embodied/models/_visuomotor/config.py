"""The settings that ACT and Diffusion Policy share."""

from dataclasses import dataclass

import numpy as np

from paddle_embodied.backbones.resnet_size import IMAGENET_MEAN, IMAGENET_STD, ResNetSize
from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Robot, Transform
from paddle_embodied.core.settings import setting
from paddle_embodied.robots.scaling import Scale
from paddle_embodied.transforms.pushing import STATE_WIDTH, Pushing
from paddle_embodied.transforms.relative import RelativeJoints

Size = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class VisuomotorRobot(RelativeJoints):
    environment_dims: int = setting(
        0, "The state's last columns that are LeRobot's `observation.environment_state`.", least=0, robot=True
    )
    pixel_mean: tuple[float, ...] = setting(
        IMAGENET_MEAN, "Subtracted from pixels in 0 to 1: three numbers, or three for each camera.", robot=True
    )
    pixel_std: tuple[float, ...] = setting(IMAGENET_STD, "What they are then divided by, likewise.", robot=True)
    pushing: Pushing | None = setting(None, "Takes a planar push in the frame of the pushed object.", robot=True)

    def width(self, robot: Robot, kind: str) -> int:
        return STATE_WIDTH if self.pushing and kind == "state" else robot.width(kind)

    def pixel_scales(self, robot: Robot) -> dict[str, Scale]:
        """Of each camera's three colours, in 0 to 1."""
        shape = len(robot.cameras), 3
        means, stds = (np.resize(np.array(part, np.float32), shape) for part in (self.pixel_mean, self.pixel_std))
        return dict(zip(robot.cameras, map(Scale, means, stds), strict=True))

    def transforms(self, robot: Robot) -> list[Transform]:
        require(
            self.environment_dims <= robot.state_dim,
            f"model.environment_dims is {self.environment_dims}, and the state of '{robot.embodiment}' has "
            f"{robot.state_dim} columns. Add the environment's to data.state_keys, after the robot's own.",
        )
        require(
            {len(self.pixel_mean), len(self.pixel_std)} <= {3, 3 * len(robot.cameras) or 3} and min(self.pixel_std) > 0,
            "model.pixel_mean and model.pixel_std need three numbers, or three for each of the "
            f"{len(robot.cameras)} cameras of '{robot.embodiment}'. The deviations must be above 0.",
        )
        if not self.pushing:
            return super().transforms(robot)
        self.pushing.check(robot)
        require(
            not (self.relative_action_dims or self.environment_dims),
            "model.pushing replaces the state and the actions. Leave out relative actions and model.environment_dims.",
        )
        return [self.pushing]


@dataclass(frozen=True)
class VisuomotorConfig(VisuomotorRobot, ModelConfig):
    resnet: ResNetSize = setting(ResNetSize(), "The image encoder.")
    resnet_weights: str = setting(
        "imagenet",
        "Without --pretrained-checkpoint, the ResNet's start: `imagenet`, `random`, a file, a folder or a hub name.",
        inherit=False,
    )
    image_size: Size | None = setting(None, "Frames are resized to this height and width. Unset: the cameras' own.")

    def __post_init__(self) -> None:
        require(min(self.image_size or (1,)) > 0, "model.image_size must be a height and a width above 0.")
