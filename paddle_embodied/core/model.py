"""A model is its settings, its network and the names of its weights. A `Processor` makes its batches."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from paddle_embodied.core.chunking import Chunking
from paddle_embodied.core.config import DataConfig, ModelConfig
from paddle_embodied.core.encoders import Encoder
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.layouts import Layout
from paddle_embodied.core.processors import EPISODES, EpisodeProcessor, Processor
from paddle_embodied.core.sample import Robot
from paddle_embodied.core.sampling import Sampler
from paddle_embodied.core.text import Tokenizer, load_tokenizer
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.robots.conventions import Conventions
from paddle_embodied.robots.embodiment import Embodiment, RobotConfig, RobotKeys
from paddle_embodied.robots.slots import SlotTable
from paddle_embodied.robots.statistics import Statistics, Summaries

Config = TypeVar("Config", bound=ModelConfig)


@dataclass(frozen=True)
class ParallelPlan:
    """Layer paths, in which `*` stands for one segment."""

    units: tuple[str, ...] | None = None  # gathered one at a time at stage 3. None: the members of LayerLists
    recompute: tuple[str, ...] = ()  # what --recompute recomputes
    float32: tuple[str, ...] = ()  # what --dtype bfloat16 leaves alone
    lora_targets: tuple[str, ...] = ()  # path endings of the linear layers that get adapters
    lora_trained: tuple[str, ...] = ()  # trained in full beside the adapters


@dataclass(frozen=True)
class Offers:
    """What a policy can do beyond `forward` and `predict`."""

    chunking: Chunking | None = None  # `predict` takes `steering=`, which these settings make
    guidance: bool = False  # `predict` takes `guidance=`
    # `imagine(batch, sample)` samples video from the start of one training sample, for previews. It gives normalised
    # latents [frames, rows, columns, channels] for the first of the clips that the sample sent to the "vae" encoder.
    imagination: bool = False
    samples_on_device: bool = False  # `predict` never reads a tensor on the host, so a graph can record it

    @staticmethod
    def of(policy: Any) -> "Offers":
        return getattr(policy, "offers", Offers())


class Policy(Protocol):
    """A `paddle.nn.Layer` that knows no ranks, files or robot units. Frozen parameters have `stop_gradient` set.

    It is given an attribute `encoders`, which maps the name of each frozen encoder to its layer, for a `predict` that
    needs more than features.
    """

    plan: ParallelPlan
    offers: Offers  # may be left out

    def forward(self, batch: Any) -> Mapping[str, Any]:
        """A weighted sum for each loss term. The loss is the total of each sum over its global count."""

    def predict(self, batch: Any, memory: Any) -> tuple[Any, Any]:
        """Actions [B, A, D] in the model's units, and what to remember of the episode (None at its start)."""


class Model(abc.ABC, Generic[Config]):
    """Register a subclass with `register_model`. It goes to the loading workers, so it imports Paddle only lazily."""

    config_class: ClassVar[type[ModelConfig]]
    data_config_class: ClassVar[type[DataConfig]] = DataConfig
    robot_config_class: ClassVar[type[RobotConfig]] = RobotConfig
    sample_kinds: ClassVar[tuple[str, ...]]  # what it learns from: EPISODES, CONVERSATIONS
    layouts: ClassVar[Sequence[Layout]] = ()  # other projects' policy folders that it reads or writes
    steps_setting: ClassVar[str] = "inference_steps"  # the field of its config that --steps sets
    sampler_class: ClassVar[type[Sampler] | None] = None  # what its policy's `predict` runs, for an ONNX export
    reads_text: ClassVar[bool] = True  # if not, it has no tokenizer, and needs no instructions and no prompt

    def __init__(self, config: Config, robots: Sequence[Embodiment | Robot], tokenizer_source: Any = None) -> None:
        """A bare `Robot` is a new one, and takes its settings from the config."""
        self.config = config
        embodiments = [own if isinstance(own, Embodiment) else self.embodiment_of(own, config) for own in robots]
        if slots := self.slot_table(config):
            embodiments = slots.filled(embodiments)
        self.embodiments = {own.name: own.with_conventions(self.conventions) for own in embodiments}
        self.robots = {name: own.robot for name, own in self.embodiments.items()}
        self.configs = {own.name: self._config_for(own) for own in embodiments}  # each with that robot's own keys
        if len(embodiments) == 1:
            (self.config,) = self.configs.values()
        RobotKeys(type(config), dataclasses.asdict(config)).check_names(self.robots)
        self.tokenizer_source = config.tokenizer if tokenizer_source is None else tokenizer_source
        require(
            self.reads_text or (config.tokenizer == "builtin" and not config.advantage_guidance),
            f"{config.model_type} reads no text. Leave out model.tokenizer and model.advantage_guidance.",
        )
        self.check_robots()
        self.check()

    @classmethod
    def embodiment_of(cls, robot: Robot, config: Any, given: RobotKeys | None = None) -> Embodiment:
        """For a robot that no checkpoint knows. `given` are those of the config's keys that the user set."""
        settings = RobotKeys(type(config), dataclasses.asdict(config)).of(robot.embodiment)
        return Embodiment(robot, cls.robot_config_class()).with_settings(settings)

    def _config_for(self, own: Embodiment) -> Config:
        keys: dict[str, Any] = {
            item.name: getattr(own.config, item.name)
            for item in dataclasses.fields(self.config)
            if item.metadata.get("robot") is True
        }
        return dataclasses.replace(self.config, **keys)

    @classmethod
    def slot_table(cls, config: Config) -> SlotTable | None:
        """For a network in which robots have weights of their own."""
        return None

    def slot(self, embodiment: str) -> int:
        return self.embodiments[embodiment].slot or 0

    @property
    def conventions(self) -> Conventions:
        """What its settings tell evaluation about every robot."""
        return Conventions()

    @property
    def statistics(self) -> Statistics:
        return {name: own.statistics for name, own in self.embodiments.items()}

    def check_robots(self) -> None:  # noqa: B027
        """The checks that all models of a kind share. They come before `check`."""

    def check(self) -> None:  # noqa: B027
        """Raises a `UserError` if the robots do not fit the config."""

    def check_new_run(self) -> None:  # noqa: B027
        """The same, for what a new run must not do although an existing one may go on doing it."""

    def check_data(self, robot: Robot, summaries: Summaries) -> None:  # noqa: B027
        """The same, for the statistics of a new run's data."""

    @abc.abstractmethod
    def processor(self, kind: str) -> Processor:
        """What makes batches of one of its `sample_kinds`."""

    @property
    def episodes(self) -> EpisodeProcessor:
        """Its processor for robot episodes."""
        processor = self.processor(EPISODES) if EPISODES in self.sample_kinds else None
        if not isinstance(processor, EpisodeProcessor):
            raise UserError(
                f"{self.config.model_type} learns from {brief(self.sample_kinds)}, not from robot episodes."
            )
        return processor

    @abc.abstractmethod
    def build_policy(self) -> Any:
        """A `Policy`. It is built under `LazyGuard`, so its constructor must not read its parameters."""

    @abc.abstractmethod
    def weight_map(self, policy: Any) -> WeightMap:
        """What the policy's tensors are called in its authors' files."""

    @property
    def vocab_size(self) -> int:
        """Rows of the token embedding. 512 is the least that the builtin tokenizer needs."""
        return getattr(self.config, "vocab_size", 512)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_source, self.vocab_size)

    @property
    def encoders(self) -> Mapping[str, Encoder]:
        """The frozen encoders that its transforms call on, by name. See `core.encoders`."""
        return {}

    @property
    def restarted_layers(self) -> Sequence[str]:
        """Layer paths that start from random values even if upstream weights have them."""
        return ()

    @classmethod
    def settings_for_text(cls, config: Config, subtasks: bool) -> Mapping[str, Any]:
        """The `model:` keys that it needs to learn text beside actions: conversations, or else `subtasks`."""
        raise UserError(
            f"{config.model_type} cannot learn {'subtasks' if subtasks else 'from conversations'} beside actions, as "
            f"{'pi05 can' if subtasks else 'pi05 and smolvla can'}. Leave them out of the `data:` section."
        )

    @classmethod
    def settings_from_backbone(cls, model_type: str, settings: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """Its `model:` keys, if it can start from a published model of another type with these. See `backbone_map`."""
        return None

    @property
    def backbone_source(self) -> str | None:
        """The weights that a part of it starts from without --pretrained-checkpoint: a path or a hub name."""
        return None

    def backbone_map(self, policy: Any) -> WeightMap:
        """What the policy's tensors are called in the files of such a model, or of its `backbone_source`."""
        return self.weight_map(policy)
