"""What a simulator's adapter provides to the one rollout loop."""

import abc
import enum
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from paddle_embodied.core.errors import UserError
from paddle_embodied.core.settings import setting

Gripper = Literal["native", "openness"]
GRIPPER_HELP = "`native`: as the simulator takes it. `openness`: the policy gives 0 for closed and 1 for open."


class Status(enum.Enum):
    RUNNING = enum.auto()
    NEW_INSTRUCTION = enum.auto()  # the policy starts afresh, in the same scene
    SUCCESS = enum.auto()
    FAILURE = enum.auto()


class Observation(NamedTuple):
    images: Mapping[str, np.ndarray]  # upright uint8 RGB, the main view first
    state: np.ndarray
    prompt: str


@dataclass(frozen=True)
class Options:
    """A benchmark's `key=value` settings."""

    max_steps: int | None = setting(None, "Steps an episode may take. Unset: the benchmark's own limit.", least=1)


Chosen = TypeVar("Chosen", bound=Options)


class Benchmark(abc.ABC, Generic[Chosen]):
    """Its constructor is cheap: the simulator is built when an episode starts."""

    options_class: ClassVar[type[Options]] = Options
    install: ClassVar[str]  # the command that a missing simulator is answered with
    fps: ClassVar[float]
    action_dim: int
    replan_steps: ClassVar[int] = 5  # actions run from each chunk, unless the user says otherwise
    episodes: ClassVar[int] = 50  # for each task

    def __init__(self, options: Chosen) -> None:
        self.options = options

    def module(self, name: str) -> Any:
        try:
            return importlib.import_module(name)
        except ImportError as error:
            raise UserError(
                f"The simulator is not installed here ({error}). Install it with:\n  {self.install}"
            ) from None

    @abc.abstractmethod
    def tasks(self) -> list[str]:
        """Every task."""

    def default_tasks(self) -> list[str]:
        return self.tasks()

    @abc.abstractmethod
    def step_limit(self, task: str) -> int: ...

    @abc.abstractmethod
    def start(self, task: str, episode: int, seed: int) -> None:
        """The same arguments give the same scene."""

    @abc.abstractmethod
    def observe(self) -> Observation:
        """Called only when a frame is needed, since rendering is the slow part."""

    @abc.abstractmethod
    def step(self, action: np.ndarray) -> Status: ...

    def details(self) -> dict[str, Any]:
        """More for the episode's row of results.jsonl."""
        return {}

    def run_own_evaluator(self, tasks: Sequence[str], effort: Any, endpoint: Any, results: Any) -> bool:
        """For a benchmark whose own program must drive the episodes: runs it, and returns True."""
        return False

    def close(self) -> None:  # noqa: B027
        """Frees the simulator."""


def finished(is_success: object) -> Status:
    return Status.SUCCESS if is_success else Status.RUNNING


def gripper_command(value: float, convention: Gripper, opens_at: float) -> float:
    """For a simulator whose gripper opens at `opens_at`, which is 1 or -1, and closes at the other."""
    return value if convention == "native" else opens_at if value > 0.5 else -opens_at
