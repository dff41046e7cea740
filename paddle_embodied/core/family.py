"""What a model family gives the trainer and the server."""

import abc
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from paddle_embodied.core.config import DataConfig, ModelConfig, RunConfig
from paddle_embodied.core.encoders import Encoder
from paddle_embodied.core.sample import Draw, Robot, Sample, SampleSource, Transform, Window
from paddle_embodied.core.statistics import Statistics
from paddle_embodied.core.text import Tokenizer, load_tokenizer
from paddle_embodied.core.weights import WeightMap

Config = TypeVar("Config", bound=ModelConfig)


class Batch(Protocol):
    """A frozen dataclass. Its NumPy arrays reach the policy as tensors; ranges, ints and text stay on the host."""

    @property
    def counts(self) -> Mapping[str, float]:
        """For each loss term, what its sum is to be divided by. The trainer adds these up over the global batch."""


@dataclass(frozen=True)
class ParallelPlan:
    """Layer paths, in which `*` stands for one segment."""

    units: tuple[str, ...] | None = None  # gathered one at a time at stage 3. None: the members of LayerLists
    recompute: tuple[str, ...] = ()  # what --recompute recomputes
    float32: tuple[str, ...] = ()  # what --dtype bfloat16 leaves alone
    lora_targets: tuple[str, ...] = ()  # path endings of the linear layers that get adapters
    lora_trained: tuple[str, ...] = ()  # trained in full beside the adapters


class Policy(Protocol):
    """A `paddle.nn.Layer` that knows no ranks, files or robot units. Frozen parameters have `stop_gradient` set.

    It is given an attribute `encoders`, which maps the name of each frozen encoder to its layer, for a `predict` that
    needs more than features.
    """

    plan: ParallelPlan

    def forward(self, batch: Any) -> Mapping[str, Any]:
        """A weighted sum for each loss term. The loss is the total of each sum over its global count."""

    def predict(self, batch: Any, memory: Any) -> tuple[Any, Any]:
        """Actions [B, A, D] in the model's units, and what to remember of the episode (None at its start)."""


class Family(abc.ABC, Generic[Config]):
    """Everything about a model that is not its network. It goes to the loading workers, so it imports no Paddle."""

    config_class: ClassVar[type[ModelConfig]]
    data_config_class: ClassVar[type[DataConfig]] = DataConfig
    # Whether an episode's memory needs every frame since the last call. Clients then send those, and run whole chunks.
    streams: ClassVar[bool] = False

    def __init__(self, config: Config, robots: Sequence[Robot], tokenizer_source: Any = None) -> None:
        self.config = config
        self.robots = {robot.embodiment: robot for robot in robots}
        self.tokenizer_source = config.tokenizer if tokenizer_source is None else tokenizer_source
        self.check()

    def check(self) -> None:  # noqa: B027
        """Raises a `UserError` if the robots do not fit the config."""

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int: ...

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

    def slot_settings(self) -> Mapping[str, tuple[str, int]]:
        """Where robots have weights of their own: for each, the setting that picks them, and its value in effect."""
        return {}

    @abc.abstractmethod
    def build_policy(self) -> Any:
        """A `Policy`. It is built under `LazyGuard`, so its constructor must not read its parameters."""

    @abc.abstractmethod
    def weight_map(self, policy: Any) -> WeightMap: ...

    @abc.abstractmethod
    def window(self, robot: Robot, steps_left: int, rng: np.random.Generator) -> Window:
        """The steps of a sample that starts `steps_left` steps before its episode's end."""

    def windows(self, robot: Robot, steps_left: int) -> Sequence[Window]:
        """For `precompute`: all that `window` can return. A family whose choice of frames is random overrides this."""
        return [self.window(robot, steps_left, np.random.default_rng(0))]

    def min_steps(self, robot: Robot) -> int:
        """A sample starts only where this many steps are left."""
        return 1

    def cost(self, robot: Robot, window: Window) -> float:
        """Relative work for one sample. The sampler evens it out over the ranks."""
        return float(len(robot.cameras) * len(window.frames))

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str] | None:
        """Height, width and method that every frame is brought to first. This is what the frame cache stores."""
        return None

    def action_transforms(self, robot: Robot) -> Sequence[Transform]:
        """Steps that change what states and actions mean. Statistics are taken after them, on samples with no image."""
        return ()

    @abc.abstractmethod
    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        """The remaining steps: scaling, augmentation, text."""

    @abc.abstractmethod
    def collate(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Batch:
        """Joins transformed samples and draws their noise. When serving, the samples have no actions."""

    def shipped_statistics(self, pretrained: Path) -> Statistics:
        """Statistics that come with upstream weights and should replace the computed ones, by embodiment."""
        return {}

    @classmethod
    def own_sources(cls, config: RunConfig) -> tuple[SampleSource, SampleSource | None] | None:
        """Training and validation samples, for a family that does not learn from robot episodes."""
        return None
