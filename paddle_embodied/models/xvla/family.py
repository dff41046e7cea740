"""X-VLA as the trainer and the server see it."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.family import PADDED_WIDTHS, Family, TrainingBatch
from paddle_embodied.core.processors import Limit
from paddle_embodied.core.ranges import Slots
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Draw, Robot, Sample, Transform
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models.xvla.actions import TWO_ARMS, ActionSpace, action_space
from paddle_embodied.models.xvla.config import DOMAINS, FIRST_UNPUBLISHED, XvlaConfig
from paddle_embodied.models.xvla.layouts.authors import AuthorsLayout
from paddle_embodied.models.xvla.layouts.lerobot import XvlaLayout
from paddle_embodied.models.xvla.processing import (
    PaddedPrompt,
    XvlaBatch,
    XvlaObservations,
    XvlaTargets,
    spread_time,
    standardised,
    time_code,
)
from paddle_embodied.models.xvla.sampling import Renoising
from paddle_embodied.robots.conventions import Conventions
from paddle_embodied.robots.embodiment import Embodiment
from paddle_embodied.robots.slots import SlotTable
from paddle_embodied.robots.statistics import Statistics, Summaries
from paddle_embodied.transforms.images import ColorJitter, fit_inside
from paddle_embodied.transforms.relative import RelativeJoints
from paddle_embodied.transforms.vectors import Normalize, PadActions, pad_columns

logger = logging.getLogger(__name__)

_USE_AUTO = "For other robots set model.action_mode=auto."


@register_model("xvla")
class Xvla(Family[XvlaConfig]):
    config_class = XvlaConfig
    robot_config_class = RelativeJoints
    sampler_class = Renoising
    layouts = (XvlaLayout(), AuthorsLayout())
    needs_camera = True
    width_settings = PADDED_WIDTHS

    @classmethod
    def slot_table(cls, config: XvlaConfig) -> SlotTable:
        count = config.num_domains
        published = {name: domain for name, domain in DOMAINS.items() if domain < count}
        return SlotTable(count, "model.domains.{}", range(config.first_free_domain, count), published, climbs=True)

    @property
    def conventions(self) -> Conventions:
        return Conventions(pose="ee6d" if self.config.action_mode == "ee6d" else None)

    @property
    def vocab_size(self) -> int:
        return self.config.language.vocab_size

    @functools.cached_property
    def space(self) -> ActionSpace:
        widest = max(robot.action_dim for robot in self.robots.values())
        return action_space(self.config.action_mode, widest, self.width("action"))

    def width_of(self, own: Embodiment, kind: str) -> int:
        return own.robot.width(kind) if kind == "action" or self.config.use_state else 0

    def width(self, kind: str) -> int:
        if kind == "action" and self.config.action_mode != "auto":
            return TWO_ARMS[self.config.action_mode].width
        return super().width(kind) if kind == "action" or self.config.use_state else 0

    @property
    def views(self) -> int:
        return self.config.views or max(len(robot.cameras) for robot in self.robots.values())

    def check(self) -> None:
        config = self.config
        for robot in self.robots.values():
            self._check_robot(robot)
        require(
            config.scaling == "identity" or not self.space.binary_columns,
            f"model.action_mode={config.action_mode} needs grippers from 0 to 1, so model.scaling must be identity. "
            f"{_USE_AUTO}",
        )
        encoded = config.vision.tokens + config.text_tokens
        total = config.action_horizon + encoded + (self.views - 1) * config.vision.tokens
        for part, tokens, limit in (
            ("language", encoded, config.language.positions),
            ("head", total, config.head.positions),
        ):
            require(
                tokens <= limit,
                f"A sample has {tokens} tokens and model.{part}.positions is {limit}. Raise it, or use smaller images, "
                "fewer views, fewer text tokens or a shorter horizon.",
            )

    def check_new_run(self) -> None:
        # Bare weights do not say which domains are taken, so a new robot may land on one of the authors'.
        owners = {domain: name for name, domain in DOMAINS.items() if self.config.num_domains > FIRST_UNPUBLISHED}
        for name in self.robots.keys() - {*self.config.domains, *DOMAINS}:
            if (domain := self.slot(name)) in owners and domain >= self.config.first_free_domain:
                logger.warning(
                    f"'{name}' takes domain {domain}, which is {owners[domain]}'s in the published weights. To start "
                    f"from a domain of its own, set model.first_free_domain={FIRST_UNPUBLISHED}."
                )

    def _check_robot(self, robot: Robot) -> None:
        name, mode, width = robot.embodiment, self.config.action_mode, self.space.width
        require(
            len(robot.cameras) <= self.views,
            f"'{name}' has {len(robot.cameras)} cameras and the model {self.views} slots. "
            "Raise model.views, or choose fewer with data.cameras.",
        )
        require(
            mode == "auto" or robot.action_dim in (width // 2, width),
            f"model.action_mode={mode} is for one or two arms of {width // 2} action dimensions, and '{name}' has "
            f"{robot.action_dim}. {_USE_AUTO}",
        )
        require(
            not set(self.configs[name].relative_action_dims) & set(self.space.binary_columns),
            f"model.action_mode={mode} has grippers in the columns {self.space.binary_columns}, which cannot be "
            "relative. Set model.relative_action_dims without them.",
        )

    def build_policy(self) -> Any:
        from paddle_embodied.models.xvla.policy import XvlaPolicy

        return XvlaPolicy(self.config, self.space, self.width("state"))

    def weight_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.models.xvla.policy import weight_map

        return weight_map(policy)

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str]:
        side = self.config.vision.image_size
        if self.config.resize == "pad":
            return *fit_inside(robot.cameras[camera], side, side), "bilinear"
        return side, side, "bicubic_8bit" if self.config.resize == "stretch_8bit" else "bicubic_antialias"

    def prompt_limit(self, sample: Sample) -> Limit:
        return Limit(len(self.tokenizer.encode(sample.instruction)), self.config.text_tokens, "model.text_tokens")

    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        return [
            Normalize.fit(statistics[robot.embodiment], self.config.scaling),
            PadActions(robot.action_dim, self.space.width),
            ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2, hue=0.0),
            PaddedPrompt(self.tokenizer, self.config.text_tokens),
        ]

    def check_data(self, robot: Robot, summaries: Summaries) -> None:
        actions = summaries["action"]
        for column in self.space.binary_columns:
            if column < robot.action_dim:
                low, high = actions.min[column], actions.max[column]
                require(
                    low >= -1e-6 and high <= 1 + 1e-6,
                    f"model.action_mode={self.config.action_mode} reads action column {column} as a gripper from 0 to "
                    f"1, and in '{robot.embodiment}' it runs from {low:.3g} to {high:.3g}. {_USE_AUTO}",
                )

    def observation_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> XvlaObservations:
        config, horizon = self.config, self.config.action_horizon
        domains = np.array([self.slot(sample.embodiment) for sample in samples], np.int64)
        features = (config.vision.tokens + config.text_tokens, (self.views - 1) * config.vision.tokens)
        frames, view_images = self._frames(samples)
        noise_shape = (horizon, self.space.width)
        return XvlaObservations(
            pixels=standardised(frames, config.vision.image_size),
            view_images=view_images,
            tokens=np.stack([sample.extras["tokens"] for sample in samples]),
            is_padding=np.stack([sample.extras["is_padding"] for sample in samples])[..., None].astype(np.float32),
            domains=domains,
            action_slots=Slots(domains, horizon),
            feature_slots=tuple(Slots(domains, length) for length in features if length),
            state=np.repeat(self._states(samples)[:, None], horizon, axis=1) if self.width("state") else None,
            continuous=self.space.continuous(self.space.width),
            noise=np.stack([draw.rng("noise").standard_normal(noise_shape, np.float32) for draw in draws]),
        )

    def _frames(self, samples: Sequence[Sample]) -> tuple[list[np.ndarray], np.ndarray]:
        """The frames that are present, and which of them each camera slot holds."""
        frames: list[np.ndarray] = []
        slots = np.full((len(samples), self.views), -1, np.int64)
        for row, sample in zip(slots, samples, strict=True):
            cameras = list(self.robots[sample.embodiment].cameras)
            if self.config.absent_camera == "move_up":
                cameras = [camera for camera in cameras if camera in sample.images]
            for slot, camera in enumerate(cameras):
                if camera in sample.images:
                    row[slot] = len(frames)
                    frames.append(sample.images[camera][0])
        return frames, np.where(slots < 0, len(frames), slots).ravel()

    def _states(self, samples: Sequence[Sample]) -> np.ndarray:
        states = [np.zeros(0) if sample.state is None else sample.state[0] for sample in samples]
        padded = np.array([pad_columns(state, self.width("state")) for state in states], np.float32)
        return padded * self.space.continuous(self.width("state"))

    def training_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> XvlaBatch:
        """As in the references, the last action of an episode is also the target past its end."""
        config, horizon = self.config, self.config.action_horizon
        weights = {name: np.zeros((len(samples), 1, self.space.width), np.float32) for name in self.space.terms}
        counts = dict.fromkeys(weights, 0.0)
        for i, sample in enumerate(samples):
            own = action_space(config.action_mode, self.robots[sample.embodiment].action_dim, self.space.width)
            for name, term in own.terms.items():
                weights[name][i, 0, list(term.columns)] = term.weight
                counts[name] += len(term.columns) * horizon
        time = np.array([spread_time(draw) for draw in draws], np.float32)
        targets = XvlaTargets(
            actions=np.array([sample.targets for sample in samples], np.float32),
            time=time[:, None, None],
            time_code=np.repeat(time_code(time, config.head.time_width)[:, None], horizon, axis=1),
            term_weights=weights,
        )
        return TrainingBatch(self.observation_batch(samples, draws), targets, counts)
