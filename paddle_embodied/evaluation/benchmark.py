"""What a simulator's adapter provides to the one rollout loop."""

import abc
import enum
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from paddle_embodied.core.errors import UserError
from paddle_embodied.core.settings import setting
from paddle_embodied.robots.conventions import GRIPPER_HELP, Conventions, Flip, Gripper

FLIP_HELP = "How the simulator's frames are mirrored for the policy."
_MIRRORED_AXES = {"none": (), "vertical": (0,), "horizontal": (1,), "both": (0, 1)}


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


@dataclass(frozen=True)
class ArmOptions(Options):
    """For a benchmark that follows a checkpoint's conventions. A value that the user gives wins over them."""

    gripper: Gripper = setting("native", GRIPPER_HELP)
    flip: Flip = setting("none", FLIP_HELP)


class TrainedRobot(NamedTuple):
    """What a policy's server says of the robot that it was trained for."""

    cameras: Sequence[str]
    state_dim: int
    action_dim: int
    conventions: Conventions


Chosen = TypeVar("Chosen", bound=Options)


class Benchmark(abc.ABC, Generic[Chosen]):
    """Its constructor is cheap: the simulator is built when an episode starts."""

    options_class: ClassVar[type[Options]] = Options
    install: ClassVar[str]  # the command that a missing simulator is answered with
    fps: ClassVar[float]
    action_dim: int
    replan_steps: int = 5  # actions run from each chunk, unless the user or the checkpoint says otherwise
    # How many first columns of an action are moves from the present pose. The others are targets. None: not known.
    move_columns: int | None = None
    episodes: ClassVar[int] = 50  # for each task
    stops_at_success: bool = True  # if not, the episode runs to its limit and only the last step is judged
    rule_version: ClassVar[int] = 1  # raise it when results with the same options stop being comparable

    def __init__(self, options: Chosen) -> None:
        self.options = options

    def module(self, name: str) -> Any:
        try:
            return importlib.import_module(name)
        except ImportError as error:
            raise UserError(
                f"The simulator is not installed here ({error}). Install it with:\n  {self.install}"
            ) from None

    def options_for(self, robot: TrainedRobot) -> dict[str, Any]:
        """The options that such a policy needs. One that this benchmark does not have is reported to the user."""
        return {name: value for name, value in vars(robot.conventions).items() if value is not None}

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

    def picture(self, seen: Observation) -> np.ndarray:
        """The frame that a replay shows for the present observation."""
        return next(iter(seen.images.values()))

    def prepare_chunk(self, actions: np.ndarray) -> np.ndarray:
        """Sees each chunk whole, before its first action is run."""
        return actions

    def waiting_action(self, last: np.ndarray) -> np.ndarray:
        """Keeps the robot where the `last` action left it, while it waits for a chunk."""
        if self.move_columns is None:
            raise UserError("This benchmark sets no `move_columns`, so its robot cannot wait. Use --chunking async.")
        return np.concatenate([np.zeros(self.move_columns), last[self.move_columns :]])

    @abc.abstractmethod
    def step(self, action: np.ndarray) -> Status: ...

    def expert_action(self) -> np.ndarray:
        """What a scripted expert would do now, for `--takeover`."""
        raise UserError("This benchmark has no expert. Leave --takeover out.")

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


def mirrored(image: np.ndarray, flip: Flip) -> np.ndarray:
    return np.ascontiguousarray(np.flip(image, _MIRRORED_AXES[flip]))


def gripper_command(value: float, convention: Gripper, opens_at: float, threshold: float = 0.5) -> float:
    """For a simulator whose gripper opens at `opens_at`, which is 1 or -1, and closes at the other."""
    if convention == "native":
        return value
    is_open = value > threshold if convention == "openness" else value <= threshold
    return opens_at if is_open else -opens_at
