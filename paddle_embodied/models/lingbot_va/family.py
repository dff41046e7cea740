"""LingBot-VA as the trainer and the server see it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from paddle_embodied.backbones.umt5_inputs import text_limit
from paddle_embodied.backbones.wan_tokens import PATCH
from paddle_embodied.core.errors import require
from paddle_embodied.core.processors import Limit
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Draw, Robot, Sample, Transform, Window
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._wan import WanFamily
from paddle_embodied.models.lingbot_va import clips
from paddle_embodied.models.lingbot_va.actions import ToChannels
from paddle_embodied.models.lingbot_va.config import LingBotVAConfig, LingBotVARobot
from paddle_embodied.models.lingbot_va.layouts import AuthorsLayout, LingBotVALayout
from paddle_embodied.models.lingbot_va.processing import ForEncoders, Observation
from paddle_embodied.robots.statistics import Statistics


@register_model("lingbot_va")
class LingBotVA(WanFamily[LingBotVAConfig]):
    config_class = LingBotVAConfig
    robot_config_class = LingBotVARobot
    layouts = (LingBotVALayout(), AuthorsLayout())
    width_settings: ClassVar[Mapping[str, str]] = {"action": "action_dim"}
    streams = True
    steps_setting = "action_steps"

    def check(self) -> None:
        for name, robot in self.robots.items():
            require(
                self.configs[name].camera_layout == "row" or len(robot.cameras) == 3,
                f"model.camera_layout=wrists_above needs 3 cameras, and '{name}' has {len(robot.cameras)}. "
                "Set data.cameras to the head camera, the left wrist and the right wrist.",
            )

    def build_policy(self) -> Any:
        from paddle_embodied.models.lingbot_va.policy import LingBotVAPolicy

        return LingBotVAPolicy(self.config, self.width("action"))

    def weight_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.models.lingbot_va.policy import weight_map

        return weight_map(policy)

    def min_steps(self, robot: Robot) -> int:
        return self.config.actions_per_frame + 1

    def window(self, robot: Robot, steps_left: int, rng: np.random.Generator) -> Window:
        """The length depends on where a clip starts and not on `rng`, so a feature cache holds one clip a step."""
        (fewest, most), per_frame = self.config.clip_frames, self.config.actions_per_frame
        frames = min(fewest + steps_left % (most - fewest + 1), 1 + (steps_left - 1) // per_frame)
        steps = (frames - 1) * per_frame
        return Window(frames=tuple(range(0, steps + 1, self.config.image_stride)), actions=tuple(range(steps)))

    def cost(self, robot: Robot, window: Window) -> float:
        """Tokens. Attention has a window, so the work grows about in step with them."""
        config = self.config
        pixels = sum(height * width for height, width, _ in (self.resize(robot, name) for name in robot.cameras))
        frames = 1 + len(window.actions) // config.actions_per_frame
        return frames * (pixels / (PATCH * config.vae.stride) ** 2 + config.actions_per_frame)

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str]:
        own: Any = self.embodiments[robot.embodiment].config
        height, width = own.image_size or self.config.image_size
        is_wrist = own.camera_layout == "wrists_above" and camera != next(iter(robot.cameras))
        return (height // 2, width // 2, "bilinear") if is_wrist else (height, width, "bilinear")

    def prompt_limit(self, sample: Sample) -> Limit:
        return text_limit(self.tokenizer, sample.instruction, self.config.max_text_tokens, "model.max_text_tokens")

    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        config, summary = self.configs[robot.embodiment], statistics[robot.embodiment]["action"]
        channels, width = config.channels(robot), self.width("action")
        sizes = {camera: self.resize(robot, camera)[:2] for camera in robot.cameras}
        return [
            ToChannels.fit(summary, config.relative_poses, channels, width, config.actions_per_frame),
            ForEncoders(self.tokenizer, config, sizes, config.mirrors(robot)),
        ]

    def observation_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Observation:
        (sample,), (draw,) = samples, draws  # each episode has a cache of its own
        return Observation.of(sample, draw.rng("flow"), self.config)

    def training_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> clips.TrainingBatch:
        config, rng = self.config, draws[0].step_rng("mask")
        drawn = [clips.Clip.draw(sample, draw.rng("flow"), config) for sample, draw in zip(samples, draws, strict=True)]
        chunk = int(rng.integers(*config.train_chunks, endpoint=True))
        window = int(rng.integers(*config.train_windows, endpoint=True))
        return clips.training_batch(drawn, chunk, window, config)
