"""Cosmos3 as the trainer and the server see it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from paddle_embodied.backbones.frozen import WanVideo
from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE
from paddle_embodied.core.encoders import EncodedDataConfig, Encoder
from paddle_embodied.core.errors import require
from paddle_embodied.core.family import Batch, Family
from paddle_embodied.core.processors import Limit
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Draw, Robot, Sample, Transform, Window
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models.cosmos3 import packing
from paddle_embodied.models.cosmos3.config import ACTION_LAYERS, LEROBOT_VAE_PREFIX, Cosmos3Config, Cosmos3Robot
from paddle_embodied.models.cosmos3.layouts.diffusers import DiffusersLayout
from paddle_embodied.models.cosmos3.layouts.lerobot import Cosmos3Layout
from paddle_embodied.models.cosmos3.packing import PATCH, Captions, Clip, Noise, Observations, PackedClips
from paddle_embodied.models.cosmos3.processing import (
    ChooseWording,
    Compose,
    Framing,
    WhenAugmenting,
    caption,
    prompt,
    tier_of,
    wordings,
)
from paddle_embodied.nn.flow import shifted
from paddle_embodied.robots.embodiment import Embodiment
from paddle_embodied.robots.slots import SlotTable
from paddle_embodied.robots.statistics import Statistics, Summaries
from paddle_embodied.transforms.images import ColorJitter, Crop
from paddle_embodied.transforms.vectors import Normalize, PadActions, pad_columns


def draw_level(rng: np.random.Generator, distribution: str, shift: float) -> float:
    """A training noise level. `waver` and `logitnormal` both favour the middle before the shift."""
    if distribution == "logitnormal":
        level = 1 / (1 + math.exp(rng.standard_normal()))
    else:
        level = rng.random()
        if distribution == "waver":
            level += 1.29 * (level - math.sin(math.pi / 2 * level) ** 2)
    return shifted(level, shift)


@register_model("cosmos3")
class Cosmos3(Family[Cosmos3Config]):
    config_class = Cosmos3Config
    data_config_class = EncodedDataConfig
    robot_config_class = Cosmos3Robot
    layouts = (Cosmos3Layout(), DiffusersLayout())
    needs_camera = True
    width_settings: ClassVar[Mapping[str, str]] = {"action": "max_action_dim"}

    @property
    def encoders(self) -> Mapping[str, Encoder]:
        return {"vae": WanVideo(self.config.vae, self.config.vae_weights, LEROBOT_VAE_PREFIX)}

    @property
    def restarted_layers(self) -> Sequence[str]:
        return ACTION_LAYERS if self.config.restart_action_layers else ()

    def check_data(self, robot: Robot, summaries: Summaries) -> None:
        robot.known_fps()

    def width_of(self, own: Embodiment, kind: str) -> int:
        """The state is one more row among the actions."""
        return max(own.robot.action_dim, own.robot.state_dim if self.config.use_state else 0)

    @classmethod
    def slot_table(cls, config: Cosmos3Config) -> SlotTable:
        free = range(config.domain_id, config.domains)
        return SlotTable(config.domains, "model.domain_ids.{}", free, climbs=True, in_name_order=False)

    def check(self) -> None:
        for name, robot in self.robots.items():
            require(
                min(Framing.of(robot, self.config).cells),
                f"The picture of '{name}' is under {self.config.vae.stride} pixels a side. Use larger frames.",
            )

    def build_policy(self) -> Any:
        from paddle_embodied.models.cosmos3.policy import Cosmos3Policy

        return Cosmos3Policy(self.config, self.width("action"))

    def weight_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.models.cosmos3.policy import weight_map

        return weight_map(policy, self.config)

    def horizon(self, robot: Robot) -> int:
        return self.config.action_horizon

    def min_steps(self, robot: Robot) -> int:
        return self.config.horizons[0] + 1

    def windows(self, robot: Robot, steps_left: int) -> Sequence[Window]:
        first = self.config.action_offset
        return [
            Window(frames=tuple(range(steps + 1)), actions=tuple(range(first, first + steps)))
            for steps in self.config.horizons
            if steps < steps_left
        ]

    def window(self, robot: Robot, steps_left: int, rng: np.random.Generator) -> Window:
        windows = self.windows(robot, steps_left)
        return windows[int(rng.integers(len(windows)))]

    def cost(self, robot: Robot, window: Window) -> float:
        patches = math.prod(math.ceil(side / PATCH) for side in Framing.of(robot, self.config).cells)
        return float((1 + len(window.actions) // TIME_STRIDE) * patches + len(window.actions))

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str]:
        method = "bilinear_rounded" if self.config.pixel_rounding == "down" else "bilinear_antialias"
        return *Framing.of(robot, self.config).view, method

    def prompt_limit(self, sample: Sample) -> Limit:
        captions = (
            self._caption(task, len(sample.targets), sample.embodiment) for task in wordings(sample.instruction)
        )
        return Limit(max(map(len, captions)), self.config.max_text_tokens, "model.max_text_tokens")

    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        return [
            Normalize.fit(statistics[robot.embodiment], self.config.scaling),
            PadActions(robot.action_dim, self.width("action")),
            WhenAugmenting(Crop(0.95)),
            ColorJitter(),
            Compose(tuple(robot.cameras), Framing.of(robot, self.config), self.config.pixel_rounding == "down"),
            ChooseWording(),
        ]

    def clip(self, sample: Sample, actions: np.ndarray) -> Clip:
        """Latent frames that the sample lacks, because they are still to come, are zeros."""
        config, robot = self.config, self.robots[sample.embodiment]
        rows, columns = Framing.of(robot, config).cells
        seen = sample.extras["latents"][:, :rows, :columns]
        frames = 1 + len(actions) // TIME_STRIDE
        latents = np.pad(seen, ((0, frames - len(seen)), (0, 0), (0, 0), (0, 0)))
        state = sample.state if config.use_state else None
        if state is not None:
            actions = np.concatenate([pad_columns(state[:1], self.width("action")), actions])
        return Clip(
            latents, actions, state is not None, robot.action_dim, self.slot(robot.embodiment), robot.known_fps()
        )

    def _caption(self, task: str, actions: int, embodiment: str) -> list[int]:
        text = prompt(caption(task, actions, self.robots[embodiment], self.configs[embodiment]))
        return self.tokenizer.encode(text, special_tokens=False)

    def _tokens(self, task: str, actions: int, embodiment: str) -> np.ndarray:
        tokens = self._caption(task, actions, embodiment)
        require(
            len(tokens) <= self.config.max_text_tokens,
            f"The caption for '{task[:60]}' has {len(tokens)} tokens. Raise model.max_text_tokens "
            f"({self.config.max_text_tokens}), which costs nothing for shorter captions.",
        )
        return np.array(tokens)

    def observation_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Observations:
        config, horizon = self.config, self.config.action_horizon
        clips = [self.clip(sample, np.zeros((horizon, self.width("action")), np.float32)) for sample in samples]
        texts = [self._tokens(sample.instruction, horizon, sample.embodiment) for sample in samples]
        empty_captions = None
        if config.guidance_scale != 1:
            empty_texts = [self._tokens("", horizon, sample.embodiment) for sample in samples]
            empty_captions = Captions.of(empty_texts, clips, config)
        noises = [Noise.draw(clip, draw.rng("flow")) for clip, draw in zip(clips, draws, strict=True)]
        return Observations.of(PackedClips.of(clips, texts, config), empty_captions, noises, horizon)

    def training_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Batch:
        config = self.config
        clips, texts, noises, sigmas = [], [], [], []
        for sample, draw in zip(samples, draws, strict=True):
            clip, rng = self.clip(sample, sample.targets), draw.rng("flow")
            drops_caption = draw.rng("caption").random() < config.caption_dropout
            clips.append(clip)
            texts.append(
                self._tokens("" if drops_caption else sample.instruction, len(sample.targets), sample.embodiment)
            )
            noises.append(Noise.draw(clip, rng))
            sigmas.append(draw_level(rng, config.time_distribution, self.training_shift(sample.embodiment)))
        return packing.training_batch(clips, texts, noises, sigmas, config)

    def training_shift(self, embodiment: str) -> float:
        canvas = Framing.of(self.robots[embodiment], self.config).canvas
        return self.config.training_shift or tier_of(canvas).training_shift
