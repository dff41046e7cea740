"""π0.5 as the trainer and the server see it, and the base that π0 shares."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from paddle_embodied.core import advantage
from paddle_embodied.core.errors import require
from paddle_embodied.core.family import TrainingBatch
from paddle_embodied.core.processors import Limit
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Draw, Robot, Sample, Transform, Window
from paddle_embodied.core.text import CANNOT_WRITE
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._text.family import TextFamily, acts
from paddle_embodied.models.pi05.config import FastSettings, Pi05Config, Pi05Robot, SubtaskSettings
from paddle_embodied.models.pi05.layouts.lerobot import Pi05Layout
from paddle_embodied.models.pi05.layouts.openpi import Pi05OpenpiLayout
from paddle_embodied.models.pi05.memory import Memory, Remember
from paddle_embodied.models.pi05.processing import (
    Pi05Observations,
    Pi05Targets,
    flow_targets,
    observations_of,
    time_rows,
    token_targets,
)
from paddle_embodied.models.pi05.prompts import Config, Prompting, Tokenize
from paddle_embodied.packing.conversations import Turn
from paddle_embodied.robots.statistics import Statistics
from paddle_embodied.transforms.fast import FastTokenizer
from paddle_embodied.transforms.images import fit_inside
from paddle_embodied.transforms.vectors import Normalize, PadActions


class PiFamily(TextFamily[Config]):
    prompting: ClassVar[type[Prompting]]
    robot_config_class = Pi05Robot
    needs_camera = True

    @property
    def image_side(self) -> int:
        return self.config.vision.image_size

    @property
    def image_tokens(self) -> int:
        return self.config.vision.tokens

    @property
    def barred_tokens(self) -> range:
        return self.config.fast_ids if self.config.fast.tokenizer else range(0)

    @property
    def has_subtasks(self) -> bool:
        return self.config.subtasks.predict

    @functools.cached_property
    def fast_tokenizer(self) -> FastTokenizer:
        """Only training needs it."""
        fast = self.config.fast
        tokenizer = FastTokenizer.load(str(fast.tokenizer))
        require(
            tokenizer.vocab_size <= fast.codes,
            f"{fast.tokenizer} has {tokenizer.vocab_size} codes. Set model.fast.codes={tokenizer.vocab_size}.",
        )
        return tokenizer

    @classmethod
    def settings_for_text(cls, config: Config, subtasks: bool) -> Mapping[str, Any]:
        settings = super().settings_for_text(config, subtasks=False)
        require(not subtasks or config.tokenizer != "builtin", CANNOT_WRITE)
        return {**settings, "subtasks": {"predict": True}} if subtasks else settings

    def idle_settings(self) -> dict[str, bool]:
        config, fast, subtasks = self.config, self.config.fast, self.config.subtasks
        return ({} if config.has_head else super().idle_settings()) | {
            "model.fast does nothing without model.fast.tokenizer.": not fast.tokenizer and fast != FastSettings(),
            "model.subtasks does nothing without data.subtask_key.": not subtasks.predict
            and subtasks != SubtaskSettings(),
            "With model.knowledge_insulation and no token loss, only the action expert learns.": (
                config.knowledge_insulation and not config.has_head
            ),
        }

    def check_new_run(self) -> None:
        super().check_new_run()
        if self.config.fast.tokenizer:
            self.fast_tokenizer  # noqa: B018  (so that a fault in its files shows before the weights are read)

    def weight_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.models.pi05.policy import weight_map

        return weight_map(policy, self.config)

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str]:
        side = self.config.vision.image_size
        return *fit_inside(robot.cameras[camera], side, side), self.config.resize_method

    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        return [
            Normalize.fit(statistics[robot.embodiment], self.config.scaling),
            PadActions(robot.action_dim, self.width("action")),
            self.prompting(self.tokenizer, self.config),
        ]

    def prompt_limit(self, sample: Sample) -> Limit:
        tokens = self.prompting(self.tokenizer, self.config).tokens_of(sample)
        return Limit(len(tokens), self.config.max_text_tokens, "model.max_text_tokens")

    def chunk_limit(self, sample: Sample) -> Limit | None:
        if not self.config.fast.tokenizer:
            return None
        tokens = sum(map(len, self._opening_and_codes(sample)))
        return Limit(tokens, self.config.fast.max_tokens, "model.fast.max_tokens", cuts=True)

    def _noise(self, rngs: Sequence[np.random.Generator]) -> np.ndarray:
        shape = (self.config.action_horizon, self.width("action"))
        return np.array([rng.standard_normal(shape, np.float32) for rng in rngs], np.float32).reshape(-1, *shape)

    def observations(self, samples: Sequence[Sample], noise: np.ndarray, acting: Sequence[int]) -> Pi05Observations:
        """`acting` gives the sample of each chunk of `noise`."""
        return observations_of(samples, noise, self.config, acting)

    def observation_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Pi05Observations:
        return self.observations(samples, self._noise([draw.rng("flow") for draw in draws]), range(len(samples)))

    def with_given_actions(self, batch: Pi05Observations, steps: Sequence[int]) -> Pi05Observations:
        return dataclasses.replace(batch, suffix_owners=time_rows(steps, self.config.action_horizon))

    def text_batch(self, sample: Sample) -> Pi05Observations:
        return self.observations([sample], self._noise([]), acting=[])

    def predict_subtask(self, policy: Any, sample: Sample) -> str:
        question = self.as_text([Turn("user", advantage.split(sample.instruction)[0])], sample.images)
        return self.write(policy, question, self.config.subtasks.max_tokens)[0]

    def _as_learnt(self, sample: Sample, draw: Draw) -> Sample:
        """A robot's sample teaches either its subtask, or its actions."""
        subtask = sample.extras.get("subtask")
        if subtask and draw.rng("subtask").random() < self.config.subtasks.share:
            turns = Turn("user", advantage.split(sample.instruction)[0]), Turn("assistant", subtask)
            return self.as_text(turns, sample.images)
        return self.with_action_tokens(sample) if self.config.fast.tokenizer and acts(sample) else sample

    def _opening_and_codes(self, sample: Sample) -> tuple[list[int], list[int]]:
        assert sample.action_valid is not None
        steps = np.minimum(np.arange(len(sample.targets)), max(0, sample.action_valid.sum() - 1))
        codes = self.fast_tokenizer.encode(sample.targets[steps, : self.robots[sample.embodiment].action_dim])
        return self.tokenizer.encode("Action: "), codes

    def with_action_tokens(self, sample: Sample) -> Sample:
        """LeRobot ends them with `|` and EOS. Nothing sees or scores those two, so they are left out."""
        (opening, codes), last_id = self._opening_and_codes(sample), self.config.fast_ids[-1]
        ids = [last_id - code for code in codes[: self.config.fast.max_tokens - len(opening)]]
        return sample.with_extras(action_tokens=[*opening, *ids], action_codes=len(ids))

    def training_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> TrainingBatch:
        drawn = [(self._as_learnt(sample, draw), draw) for sample, draw in self.sequences(samples, draws)]
        purposes = ["flow", *(f"flow {number}" for number in range(1, self.config.noise_draws))]
        rngs = [draw.rng(purpose) for sample, draw in drawn if acts(sample) for purpose in purposes]
        noise = self._noise(rngs)
        time = np.array([0.001 + 0.999 * rng.beta(1.5, 1) for rng in rngs], np.float32)  # high noise is more likely
        delays = [int(rng.integers(self.config.rtc.max_delay, endpoint=True)) for rng in rngs]
        return self.batch([sample for sample, _ in drawn], noise, time, delays)

    def batch(
        self, samples: Sequence[Sample], noise: np.ndarray, time: np.ndarray, delays: Sequence[int] | None = None
    ) -> TrainingBatch:
        """The training batch for given noises, times and delays: `noise_draws` in a row for each sample that acts."""
        config, delays = self.config, delays or [0] * len(noise)
        acting = [index for index, sample in enumerate(samples) if acts(sample) for _ in range(config.noise_draws)]
        observations, tokens = self.observations(samples, noise, acting), token_targets(samples, config)
        flow, counts = None, {term: count for term, (_, count) in tokens.items()}
        if acting:
            observations = self.with_given_actions(observations, delays)
            flow = flow_targets([samples[index] for index in acting], time, delays, self.robots, config)
            counts["action"] = float(flow.weights.sum())
        return TrainingBatch(observations, Pi05Targets(flow, {term: own for term, (own, _) in tokens.items()}), counts)


@register_model("pi05")
class Pi05(PiFamily[Pi05Config]):
    config_class = Pi05Config
    prompting = Tokenize
    layouts = (Pi05Layout(), Pi05OpenpiLayout())
    width_settings: ClassVar[Mapping[str, str]] = {"action": "max_action_dim"}

    def check(self) -> None:
        super().check()
        memory = self.config.memory
        for name, robot in self.robots.items():
            require(
                not memory.states or 0 < robot.state_dim <= memory.state_width,
                f"model.memory.states needs a state of up to model.memory.state_width ({memory.state_width}) "
                f"dimensions, and '{name}' has {robot.state_dim}.",
            )

    def idle_settings(self) -> dict[str, bool]:
        memory = self.config.memory
        is_idle = not (memory.images or memory.states) and memory != Memory()
        return super().idle_settings() | {"model.memory does nothing without its `images` or `states`.": is_idle}

    def window(self, robot: Robot, steps_left: int, rng: np.random.Generator) -> Window:
        memory = self.config.memory
        actions = tuple(range(self.config.action_horizon))
        return Window(memory.offsets(memory.images), memory.offsets(memory.states), actions)

    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        memory = self.config.memory
        return [*super().transforms(robot, statistics), *([Remember(memory)] if memory.images or memory.states else [])]

    def build_policy(self) -> Any:
        from paddle_embodied.models.pi05.policy import Pi05Policy

        return Pi05Policy(self.config, self.width("action"))
