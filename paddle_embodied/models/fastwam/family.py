"""FastWAM as the trainer and the server see it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_embodied.backbones.umt5_inputs import text_limit
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.processors import Limit
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Draw, Robot, Sample, Transform, Window
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._wan import WanFamily
from paddle_embodied.models.fastwam import processing
from paddle_embodied.models.fastwam.config import FastWamConfig, FastWamRobot
from paddle_embodied.models.fastwam.layouts.authors import AuthorsLayout
from paddle_embodied.models.fastwam.layouts.lerobot import FastWamLayout
from paddle_embodied.models.fastwam.processing import ForEncoders, Noise, Observations, StopAfterEnd, TrainingBatch
from paddle_embodied.robots.statistics import Statistics
from paddle_embodied.transforms.vectors import Normalize, PadActions


@register_model("fastwam")
class FastWam(WanFamily[FastWamConfig]):
    config_class = FastWamConfig
    robot_config_class = FastWamRobot
    layouts = (FastWamLayout(), AuthorsLayout())

    def check(self) -> None:
        for name, robot in self.robots.items():
            config = self.configs[name]
            require(
                config.mosaic != "robotwin" or len(robot.cameras) == 3,
                f"model.mosaic=robotwin needs 3 cameras, the head's first, and '{name}' has: {brief(robot.cameras)}. "
                "Choose them with data.cameras, or set model.mosaic=row.",
            )
            width = config.view_size[1] * (len(robot.cameras) if config.mosaic == "row" else 1)
            require(
                width % config.token_side == 0,
                f"The joined views of '{name}' are {width} pixels wide. Set model.view_size so that this divides by "
                f"{config.token_side}.",
            )

    def check_new_run(self) -> None:
        require(
            not self.config.toggle_action_dims,
            "model.toggle_action_dims changes only served actions. Give it to `serve` or `export` instead.",
        )

    def build_policy(self) -> Any:
        from paddle_embodied.models.fastwam.policy import FastWamPolicy

        return FastWamPolicy(self.config, self.width("action"), self.width("state"))

    def weight_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.models.fastwam.policy import weight_map

        return weight_map(policy)

    def window(self, robot: Robot, steps_left: int, rng: np.random.Generator) -> Window:
        frames = (index * self.config.frame_interval for index in range(self.config.video_frames))
        return Window(frames=tuple(frames), actions=tuple(range(self.config.action_horizon)))

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str]:
        config = self.configs[robot.embodiment]
        height, width = config.view_size
        shrink = 2 if config.mosaic == "robotwin" and camera != next(iter(robot.cameras)) else 1
        return height // shrink, width // shrink, "bilinear_antialias"

    def prompt_limit(self, sample: Sample) -> Limit:
        config = self.configs[sample.embodiment]
        prompt = config.prompt(sample.instruction)
        return text_limit(self.tokenizer, prompt, config.text_tokens, "model.text_tokens", config.clean_prompt)

    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        config = self.configs[robot.embodiment]
        steps: list[Transform] = [StopAfterEnd(config.delta_action_dims)] if config.delta_action_dims else []
        limit = None if config.scaling == "identity" else config.scaled_limit
        views = {camera: self.resize(robot, camera)[:2] for camera in robot.cameras}
        return [
            *steps,
            Normalize.fit(statistics[robot.embodiment], config.scaling, limit),
            PadActions(robot.action_dim, self.width("action")),
            ForEncoders(self.tokenizer, config, views),
        ]

    def draw_noise(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> list[Noise]:
        pairs = zip(samples, draws, strict=True)
        return [processing.draw_noise(sample, draw, self.config, self.width("action")) for sample, draw in pairs]

    def observation_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Observations:
        return processing.observation_batch(samples, self.draw_noise(samples, draws), self.config, self.width("state"))

    def training_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> TrainingBatch:
        real_dims = [self.robots[sample.embodiment].action_dim for sample in samples]
        noises = self.draw_noise(samples, draws)
        return processing.training_batch(samples, noises, real_dims, self.config, self.width("state"))
