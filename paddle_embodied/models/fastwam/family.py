"""FastWAM as the trainer and the server see it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Draw, Robot, Sample, Transform, Window
from paddle_embodied.core.statistics import Statistics
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._wan.family import WanFamily
from paddle_embodied.models.fastwam import processing
from paddle_embodied.models.fastwam.config import FastWamConfig
from paddle_embodied.models.fastwam.processing import Encode, Noise, SamplingBatch, StopAfterEnd, TrainingBatch
from paddle_embodied.transforms.vectors import Normalize, PadActions

_SCALED_LIMIT = 5.0


@register_model("fastwam")
class FastWam(WanFamily[FastWamConfig]):
    config_class = FastWamConfig

    @property
    def action_width(self) -> int:
        return max(robot.action_dim for robot in self.robots.values())

    @property
    def state_width(self) -> int:
        return max(robot.state_dim for robot in self.robots.values())

    def check(self) -> None:
        for name, robot in self.robots.items():
            require(robot.cameras, f"FastWAM needs a camera, and '{name}' has none.")
            require(
                self.config.mosaic != "robotwin" or len(robot.cameras) == 3,
                f"model.mosaic=robotwin needs 3 cameras, the head's first, and '{name}' has: {brief(robot.cameras)}. "
                "Choose them with data.cameras, or set model.mosaic=row.",
            )
            require(
                all(0 <= dim < robot.action_dim for dim in self.config.delta_action_dims),
                f"model.delta_action_dims must be from 0 to {robot.action_dim - 1}, the action dimensions of '{name}'.",
            )

    def build_policy(self) -> Any:
        from paddle_embodied.models.fastwam.policy import FastWamPolicy

        return FastWamPolicy(self.config, self.action_width, self.state_width)

    def weight_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.models.fastwam.weights import weight_map

        return weight_map(policy)

    def window(self, robot: Robot, steps_left: int, rng: np.random.Generator) -> Window:
        frames = (index * self.config.frame_interval for index in range(self.config.video_frames))
        return Window(frames=tuple(frames), actions=tuple(range(self.config.action_horizon)))

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str]:
        height, width = self.config.view_size
        shrink = 2 if self.config.mosaic == "robotwin" and camera != next(iter(robot.cameras)) else 1
        return height // shrink, width // shrink, "bilinear_antialias"

    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        config = self.config
        limit = None if config.scaling == "identity" else _SCALED_LIMIT
        return [
            *([StopAfterEnd(config.delta_action_dims)] if config.delta_action_dims else []),
            Normalize.fit(statistics[robot.embodiment], config.scaling, limit),
            PadActions(robot.action_dim, self.action_width),
            Encode(self.tokenizer, config, {camera: self.resize(robot, camera)[:2] for camera in robot.cameras}),
        ]

    def collate(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> TrainingBatch | SamplingBatch:
        pairs = zip(samples, draws, strict=True)
        return self.batch(samples, [processing.draw_noise(*pair, self.config, self.action_width) for pair in pairs])

    def batch(self, samples: Sequence[Sample], noises: Sequence[Noise]) -> TrainingBatch | SamplingBatch:
        if samples[0].actions is None:
            return processing.sampling_batch(samples, noises, self.config, self.state_width)
        real_dims = [self.robots[sample.embodiment].action_dim for sample in samples]
        return processing.training_batch(samples, noises, real_dims, self.config, self.state_width)
