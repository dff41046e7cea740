"""Processors turn one kind of sample into batches. They run in the loading workers, so they import no Paddle."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from paddle_embodied.core.config import RunConfig
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Draw, Robot, Sample, SampleSource, Transform, Window
from paddle_embodied.robots.statistics import Statistics

Observations = TypeVar("Observations")
Targets = TypeVar("Targets")


class Batch(Protocol):
    """A frozen dataclass. Its NumPy arrays reach the policy as tensors; ranges, ints and text stay on the host."""

    @property
    def counts(self) -> Mapping[str, float]:
        """For each loss term, what its sum is to be divided by. The trainer adds these up over the global batch."""


@dataclass(frozen=True)
class TrainingBatch(Generic[Observations, Targets]):
    """A `Batch` made of the observation batch that serving also uses, and what only the loss needs."""

    observations: Observations
    targets: Targets
    counts: Mapping[str, float]


EPISODES = "episodes"
CONVERSATIONS = "conversations"
_FAR_FROM_THE_END = 1_000_000  # steps

Sources = tuple[SampleSource, SampleSource | None]  # training samples, and validation samples if there are any


class Limit(NamedTuple):
    """The tokens that a sample needs, and the most that a setting allows."""

    tokens: int
    most: int
    setting: str
    cuts: bool = False  # whether the model's authors drop the rest. Otherwise it is an error

    @property
    def is_passed(self) -> bool:
        return self.tokens > self.most


class Processor(abc.ABC):
    @abc.abstractmethod
    def collate(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Any:
        """Joins transformed samples into a batch. Anything random in it comes from each sample's draw."""


class ConversationProcessor(Processor):
    """For conversations, plain or packed. It opens them itself, because their lengths depend on its tokenizer."""

    @abc.abstractmethod
    def open_sources(self, config: RunConfig) -> Sources: ...


class EpisodeProcessor(Processor):
    """For robot episodes: it says which steps make a sample, how they are transformed, and how they are joined."""

    robots: dict[str, Robot]  # by embodiment
    # Whether an episode's memory needs every frame since the last call. Clients then send those, and run whole chunks.
    streams: ClassVar[bool] = False

    @abc.abstractmethod
    def window(self, robot: Robot, steps_left: int, rng: np.random.Generator) -> Window:
        """The steps of a sample that starts `steps_left` steps before its episode's end."""

    def windows(self, robot: Robot, steps_left: int) -> Sequence[Window]:
        """For `precompute`: all that `window` can return. Override this if the choice of frames is random."""
        return [self.window(robot, steps_left, np.random.default_rng(0))]

    def served_window(self, robot: Robot) -> Window:
        """The frames and states that a served policy gets. Override this if `window` picks earlier ones at random."""
        return self.window(robot, _FAR_FROM_THE_END, np.random.default_rng(0)).past()

    def horizon(self, robot: Robot) -> int:
        """Actions in a predicted chunk, which starts at the present. A streaming policy's chunks may differ."""
        return sum(step >= 0 for step in self.served_window(robot).actions)

    def min_steps(self, robot: Robot) -> int:
        """A sample starts only where this many steps are left."""
        return 1

    def cost(self, robot: Robot, window: Window) -> float:
        """Relative work for one sample. The sampler evens it out over the ranks."""
        return float(max(1, len(robot.cameras) * len(window.frames)))

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str] | None:
        """Height, width and method that every frame is brought to first. This is what the frame cache stores."""
        return None

    def action_transforms(self, robot: Robot) -> Sequence[Transform]:
        """Steps that change what states and actions mean. Statistics are taken after them, on samples with no image."""
        return ()

    @abc.abstractmethod
    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        """The remaining steps: scaling, augmentation, text."""

    def prompt_limit(self, sample: Sample) -> Limit | None:
        """For a scaled sample without images. Every text of the data is tried before the first step."""
        return None

    def chunk_limit(self, sample: Sample) -> Limit | None:
        """The same, for a model that writes the sample's actions as tokens."""
        return None

    def observation_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Any:
        """What `Policy.predict` takes: a frozen dataclass of what the robot sees. It reads no actions.

        A policy that samples keeps its starting noise in a field `noise`, [samples, horizon, padded width], so that a
        caller can replace it. Noise for video goes in `video_noise`.
        """
        raise UserError(f"{type(self).__name__} needs a method `observation_batch`, or else `collate`.")

    def with_given_actions(self, batch: Any, steps: Sequence[int]) -> Any:
        """The observation batch, for a network that is told how many of each sample's first actions have no noise."""
        return batch

    def training_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Batch:
        """What `Policy.forward` takes. Usually a `TrainingBatch`: the observation batch, with targets added."""
        raise UserError(f"{type(self).__name__} needs a method `training_batch`, or else `collate`.")

    def collate(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Any:
        """The batch for serving if the samples carry no targets, else the one for training."""
        make = self.training_batch if samples[0].has_targets else self.observation_batch
        return make(samples, draws)


class CoTrainingProcessor(EpisodeProcessor):
    """For a model that learns from conversations beside robot episodes. Its `training_batch` takes both kinds."""

    @abc.abstractmethod
    def open_conversations(self, path: str, workers: int) -> Any:
        """The checked rows of a packed or plain JSONL file, as `packing.rows.FileRows`."""

    @abc.abstractmethod
    def answer(self, policy: Any, conversation: Any, max_new_tokens: int) -> tuple[str, bool]:
        """The greedy answer to a conversation in which the user speaks last, and whether it was finished."""

    @property
    def has_subtasks(self) -> bool:
        """Whether it first says what to do next, and then acts on that text, which is `extras["subtask"]`."""
        return False

    def predict_subtask(self, policy: Any, sample: Sample) -> str:
        """For a transformed observation. Empty text leaves the instruction as it is."""
        return ""

    def collate(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Any:
        has_text = any("row" in sample.extras for sample in samples)
        return self.training_batch(samples, draws) if has_text else super().collate(samples, draws)
