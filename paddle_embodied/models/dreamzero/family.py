"""DreamZero as the trainer and the server see it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paddle_embodied.backbones.frozen import ClipImage, Umt5Text, WanVideo
from paddle_embodied.backbones.umt5_inputs import prompt_tokens, text_limit
from paddle_embodied.backbones.wan_tokens import PATCH
from paddle_embodied.core.encoders import Encoder, Pending
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.family import PADDED_WIDTHS
from paddle_embodied.core.processors import Limit
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Draw, Robot, Sample, Transform, Window
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._wan import WanFamily
from paddle_embodied.models.dreamzero import processing
from paddle_embodied.models.dreamzero.config import ENCODER_PREFIXES, DreamZeroConfig, DreamZeroRobot
from paddle_embodied.models.dreamzero.layouts.authors import AuthorsLayout
from paddle_embodied.models.dreamzero.mosaics import NEGATIVE_PROMPT, Mosaic, find_mosaic
from paddle_embodied.models.dreamzero.processing import DreamZeroBatch, Noise, Observation, Seen
from paddle_embodied.robots.embodiment import Embodiment
from paddle_embodied.robots.statistics import Statistics
from paddle_embodied.transforms.images import ColorJitter, Crop
from paddle_embodied.transforms.vectors import Normalize, PadActions


@register_model("dreamzero")
class DreamZero(WanFamily[DreamZeroConfig]):
    config_class = DreamZeroConfig
    layouts = (AuthorsLayout(),)
    robot_config_class = DreamZeroRobot
    width_settings = PADDED_WIDTHS
    streams = True

    def width_of(self, own: Embodiment, kind: str) -> int:
        return max(1, own.robot.width(kind))

    @property
    def encoders(self) -> Mapping[str, Encoder]:
        config = self.config
        return {
            "vae": WanVideo(config.vae, config.vae_weights, ENCODER_PREFIXES["vae"]),
            "text": Umt5Text(config.text, config.text_weights, ENCODER_PREFIXES["text"]),
            "clip": ClipImage(config.clip, config.clip_weights, ENCODER_PREFIXES["clip"]),
        }

    def mosaic(self, robot: Robot) -> Mosaic:
        return find_mosaic(self.configs[robot.embodiment].mosaic, list(robot.cameras))

    def video_size(self, robot: Robot) -> tuple[int, int]:
        return self.config.video_size or self.mosaic(robot).size(self.config.view_size)

    def check(self) -> None:
        for name, robot in self.robots.items():
            tiles = self.mosaic(robot).tiles
            require(
                len(tiles) == len(robot.cameras),
                f"The mosaic shows the cameras {brief(tiles)}, and '{name}' has {brief(robot.cameras)}. List them in "
                "that order in data.cameras, or set model.mosaic=row, which takes any.",
            )
            (height, width), cell = self.video_size(robot), PATCH * self.config.vae.stride
            require(
                height % cell == 0 and width % cell == 0,
                f"The video of '{name}' is {height}x{width}, and its sides must divide by {cell}. "
                "Change model.view_size or model.video_size.",
            )

    def build_policy(self) -> Any:
        from paddle_embodied.models.dreamzero.policy import DreamZeroPolicy

        return DreamZeroPolicy(self.config, self.width("state"), self.width("action"))

    def weight_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.models.dreamzero.policy import weight_map

        return weight_map(policy)

    def min_steps(self, robot: Robot) -> int:
        return self.config.min_blocks * self.config.action_horizon + 1

    def window(self, robot: Robot, steps_left: int, rng: np.random.Generator) -> Window:
        """As many whole blocks as the episode has left. The last frame shows the result of the last action."""
        horizon = self.config.action_horizon
        steps = min(self.config.max_blocks, (steps_left - 1) // horizon) * horizon
        frames = range(0, steps + 1, horizon // self.config.block_pictures)
        return Window(tuple(frames), tuple(range(0, steps, horizon)), tuple(range(steps)))

    def cost(self, robot: Robot, window: Window) -> float:
        height, width = self.video_size(robot)
        return float(len(window.frames) * height * width)

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str] | None:
        return None if self.config.crop_first else (*self.config.view_size, "bilinear_antialias")

    def prompt_limit(self, sample: Sample) -> Limit:
        prompt = self.mosaic(self.robots[sample.embodiment]).prompt(sample.instruction)
        return text_limit(self.tokenizer, prompt, self.config.max_text_tokens, "model.max_text_tokens")

    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        config = self.config
        normalize = Normalize.fit(
            statistics[robot.embodiment], config.scaling, 1.0 if config.scaling == "q99" else None
        )
        return [
            processing.CropThenResize(config.crop, config.view_size) if config.crop_first else Crop(config.crop),
            ColorJitter(),
            normalize if config.clip_predictions else dataclasses.replace(normalize, prediction_limit=np.inf),
            PadActions(robot.action_dim, self.width("action")),
            processing.Compose(config, self.tokenizer, self.mosaic(robot), tuple(robot.cameras), self.width("state")),
        ]

    def observation_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Observation:
        require(len(samples) == 1, "DreamZero follows one episode at a time.")
        config, rng = self.config, draws[0].rng("flow")
        negative_prompt = None
        if config.guidance != 1:
            negative_prompt = Pending("text", prompt_tokens(self.tokenizer, NEGATIVE_PROMPT, config.max_text_tokens))
        seen = Seen(samples[0], negative_prompt, config)
        _, *cells = config.vae.latent_shape(1, *seen.video.shape[1:3])
        video_noise = rng.standard_normal((1, config.block_frames, *cells), np.float32)
        noise = rng.standard_normal((1, config.action_horizon, self.width("action")), np.float32)
        return Observation(seen, noise, video_noise)

    def training_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> DreamZeroBatch:
        config = self.config
        noises = [Noise.draw(sample, config, draw.rng("flow")) for sample, draw in zip(samples, draws, strict=True)]
        action_dims = [self.robots[sample.embodiment].action_dim for sample in samples]
        return processing.training_batch(samples, noises, action_dims, config)
