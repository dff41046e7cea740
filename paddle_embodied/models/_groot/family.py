"""GR00T as the trainer and the server see it. A version adds its vision tower, its prompt and its tensor names."""

import abc
import typing
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from paddle_embodied.backbones.patch_grids import Splice
from paddle_embodied.backbones.qwen3_inputs import rotary_angles
from paddle_embodied.core.errors import require
from paddle_embodied.core.family import PADDED_WIDTHS, Family, TrainingBatch
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.core.sample import Draw, Robot, Sample, Transform, Window
from paddle_embodied.models._groot import processing
from paddle_embodied.models._groot.batches import (
    TIME_BUCKETS,
    HeadRows,
    Observations,
    Readout,
    StateDraws,
    Targets,
    Time,
)
from paddle_embodied.models._groot.config import PUBLISHED_SLOTS, GrootConfig
from paddle_embodied.models._groot.embodiments import NEW_TAG, EmbodimentConfig, Tags
from paddle_embodied.models._groot.processing import PrepareViews, with_short_side
from paddle_embodied.robots.embodiment import Embodiment, RobotKeys
from paddle_embodied.robots.slots import SlotTable
from paddle_embodied.robots.statistics import Statistics
from paddle_embodied.transforms.images import ColorJitter, compact
from paddle_embodied.transforms.vectors import ToggleGrippers

Config = TypeVar("Config", bound=GrootConfig)


class Groot(Family[Config]):
    robot_config_class = EmbodimentConfig
    needs_camera = True
    width_settings = PADDED_WIDTHS
    tags: ClassVar[Tags]

    @property
    @abc.abstractmethod
    def token_side(self) -> int:
        """Pixels along the side of an image token."""

    @abc.abstractmethod
    def template(self, instruction: str, views: Sequence[int]) -> Sequence[str | list[int]]:
        """The prompt, as pieces of text and lists of token ids. `views` holds each view's number of tokens."""

    @abc.abstractmethod
    def last_resize(self, frame: np.ndarray, height: int, width: int) -> np.ndarray:
        """Brings uint8 [H, W, 3] to whole tokens, as the backbone's own processor does."""

    @abc.abstractmethod
    def tower_input(self, images: Sequence[np.ndarray]) -> Any: ...

    def prepare_views(self) -> PrepareViews:
        return PrepareViews(self.config, self.token_side, self.last_resize)

    def positions(self, sample: Sample) -> np.ndarray:
        """Where each token of a prompt stands, for the rotary angles."""
        return np.arange(len(sample.extras["tokens"]))

    @classmethod
    def slot_table(cls, config: Config) -> SlotTable:
        count, setting, tags = config.head.slots, "model.embodiments.{}.slot", cls.tags
        if count < PUBLISHED_SLOTS:  # such a head cannot hold the published weights, so it numbers its robots from 0
            return SlotTable(count, setting, range(count))
        free = [tags.first[NEW_TAG], *(slot for slot in range(count) if slot not in tags.first.values())]
        return SlotTable(count, setting, free, tags.first, tags.slots)

    @classmethod
    def embodiment_of(cls, robot: Robot, config: Any, given: RobotKeys | None = None) -> Embodiment:
        """The horizon of a size's config gives way to a checkpoint with a shorter chunk."""
        own = super().embodiment_of(robot, config)
        is_too_long = (own.settings["horizon"] or 0) > config.action_horizon
        return (
            own.with_settings({"horizon": None})
            if is_too_long and given and "horizon" not in given.of(own.name)
            else own
        )

    def settings(self, name: str) -> EmbodimentConfig:
        return typing.cast(EmbodimentConfig, self.embodiments[name].config)

    def tag(self, name: str) -> str:
        return self.settings(name).tag or (name if name in self.tags.first else NEW_TAG)

    def horizon(self, robot: Robot) -> int:
        return self.settings(robot.embodiment).horizon or self.config.action_horizon

    def width_of(self, own: Embodiment, kind: str) -> int:
        return max(1, super().width_of(own, kind))

    @property
    def reshaped_tensors(self) -> tuple[str, ...]:
        """The tensors whose shape a changed state or action width alters. They may start from random values."""
        published, tensors = type(self.config)(), []
        if self.width("state") != published.max_state_dim:
            tensors += [r"action_head\.state_encoder\.layer1\.W"]
        if self.width("action") != published.max_action_dim:
            tensors += [r"action_head\.action_encoder\.W1\.W", r"action_head\.action_decoder\.layer2\.[Wb]"]
        return tuple(tensors)

    def check(self) -> None:
        for name, robot in self.robots.items():
            require(
                self.horizon(robot) <= self.config.action_horizon,
                f"'{name}' has a horizon of {self.horizon(robot)}, and model.action_horizon is "
                f"{self.config.action_horizon}. Lower model.embodiment.horizon.",
            )

    def window(self, robot: Robot, steps_left: int, rng: np.random.Generator) -> Window:
        return Window(frames=self.settings(robot.embodiment).frames, actions=tuple(range(self.horizon(robot))))

    def cost(self, robot: Robot, window: Window) -> float:
        views = (1 if self.config.pad_to_square else max(size) / min(size) for size in robot.cameras.values())
        return sum(views) * len(window.frames)

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str] | None:
        """Frames near the model's size are cached as they are, which takes no more room and rounds only once."""
        size, edge = robot.cameras[camera], self.config.image_edge
        if min(size) <= 2 * edge or self.config.pad_to_square or robot.takes_any_size:
            return None
        return *with_short_side(size, edge), "area"

    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        config, own = self.config, self.settings(robot.embodiment)
        real, padded = (self.horizon(robot), own.width(robot, "action")), (config.action_horizon, self.width("action"))
        steps: list[Transform] = [ToggleGrippers((-1,))] if own.libero_gripper else []
        steps += [
            *own.scaling(robot, statistics[robot.embodiment], config.scaling, config.clip_outliers),
            processing.PadChunk(real, padded, self.width("state"), config.mask_past_end),
            self.prepare_views(),
        ]
        if any(config.color_jitter):
            steps.append(ColorJitter(*config.color_jitter))
        return [*steps, processing.WritePrompt(self.tokenizer, self.template, config, self.token_side)]

    def observation_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Observations:
        return self._observations(samples, self._noise([draw.rng("flow") for draw in draws]))

    def training_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> TrainingBatch[Observations, Targets]:
        rngs = [draw.rng("flow") for draw in draws]
        noise = self._noise(rngs)
        time = np.array([0.999 * (1 - rng.beta(1.5, 1)) for rng in rngs], np.float32)
        return self.noised_batch(samples, noise, time, StateDraws.of(rngs, self.config))

    def noised_batch(
        self, samples: Sequence[Sample], noise: np.ndarray, time: np.ndarray, state_draws: StateDraws
    ) -> TrainingBatch[Observations, Targets]:
        """The training batch for given random draws. GR00T's time runs from noise at 0 to data at 1."""
        robots = [self.embodiments[sample.embodiment] for sample in samples]
        widths = {name: self.width_of(own, "action") for name, own in self.embodiments.items()}
        counted = np.array([sample.action_valid for sample in samples])
        readout = Readout.of(counted, [self.slot(robot.name) for robot in robots])
        velocity = np.array([sample.targets for sample in samples]) - noise
        is_real_column = np.arange(self.width("action")) < np.array([[widths[robot.name]] for robot in robots])
        weights = is_real_column[readout.owners].astype(np.float32)
        targets = Targets(
            noisy=(noise + time[:, None, None] * velocity).reshape(-1, self.width("action")),
            time=Time.of((time * TIME_BUCKETS).astype(np.int64), self.config.head.width),
            state_draws=state_draws,
            readout=readout,
            velocity=velocity[counted],
            weights=weights,
        )
        return TrainingBatch(self._observations(samples, noise), targets, {"action": float(weights.sum())})

    def _noise(self, rngs: Sequence[np.random.Generator]) -> np.ndarray:
        shape = (self.config.action_horizon, self.width("action"))
        return np.stack([rng.standard_normal(shape, np.float32) for rng in rngs])

    def _observations(self, samples: Sequence[Sample], noise: np.ndarray) -> Observations:
        slots = [self.slot(sample.embodiment) for sample in samples]
        prompts = [sample.extras["tokens"] for sample in samples]
        tokens = np.concatenate(prompts)
        return Observations(
            images=self.tower_input(compact([view[0] for sample in samples for view in sample.images.values()])),
            splice=Splice.of(tokens, tokens == processing.IMAGE),
            angles=rotary_angles(np.concatenate([self.positions(sample) for sample in samples]), self.config.language),
            causal_ranges=Ranges.blocks([len(prompt) for prompt in prompts], causal=True),
            head=HeadRows.of([ids == processing.IMAGE for ids in prompts], slots, self.config.action_horizon),
            readout=Readout.of(np.ones(noise.shape[:2], bool), slots),
            state=np.concatenate([np.asarray(sample.state, np.float32) for sample in samples]),
            noise=noise,
        )
