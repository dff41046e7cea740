"""A layout is the way in which another project stores a policy: which files a folder has, and what they say.

A model lists its layouts in `Model.layouts`. `train`, `serve`, `eval` and `load_policy` read them, and `export` writes
those that are `WritableLayout`s.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from typing_extensions import Self

from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.episode_records import EpisodeRecord
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.sample import Robot
from paddle_embodied.core.settings import setting
from paddle_embodied.core.weights import LazyTensor
from paddle_embodied.robots.conventions import Conventions
from paddle_embodied.robots.embodiment import Embodiment, RobotKeys
from paddle_embodied.robots.statistics import Statistics, Summaries, Summary


@dataclass(frozen=True)
class RobotSettings:
    """The `robot.*` settings of `serve`, `eval`, `export` and `load_policy`: what a folder may leave out."""

    embodiment: str | None = setting(None, "Which of the folder's robots to use, or a name for its only one.")
    cameras: tuple[str, ...] | None = setting(None, "The cameras' names, in the order of the model's slots.")
    state_dim: int | None = setting(None, "Width of the state.", least=0)
    action_dim: int | None = setting(None, "Width of the action.", least=1)
    fps: float | None = setting(None, "Actions a second.", least=0.01)
    statistics: str | None = setting(None, "The file of statistics, if the folder has none or several.")
    conventions: Conventions = setting(Conventions(), "What evaluation must know of the robot's data.")

    def over(self, other: Self) -> Self:
        """These, with `other`'s values where these are unset."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        given["conventions"] = self.conventions.over(other.conventions)
        return dataclasses.replace(other, **given)


@dataclass(frozen=True)
class Request:
    """What the user has said about a folder. A layout uses it where the folder is silent."""

    file: str = ""  # the file inside the folder that the user named, if they named one
    model: Mapping[str, Any] = field(default_factory=dict)  # `model.*` keys, nested, as given: a number may be text
    robot: RobotSettings = RobotSettings()
    run: ModelConfig | None = None  # the settings of a run that starts from the folder. None when it is to be served
    # The shapes in one of the folder's weight files. A PyTorch file on the hub is downloaded for this, so ask last.
    weight_shapes: Callable[[str], Mapping[str, tuple[int, ...]]] = lambda file: {}


@dataclass(frozen=True)
class Origin:
    """Where a policy comes from. Training, serving and export all start from one. The defaults are random weights.

    A base model has settings and weights, and perhaps a robot, but no statistics.
    """

    # Keys of the `model:` section, nested. The user's own override them. Those that belong to robots hold for `robots`.
    model: Mapping[str, Any] = field(default_factory=dict)
    weights: str = ""  # the file, index or sub-folder with the tensors. Empty: found by the usual names
    tokenizer: str | None = None  # a `Folder.location` or a hub name. None: that of `model.tokenizer`
    robots: Sequence[Robot] = ()
    statistics: Statistics = field(default_factory=dict)
    # Setting -> what it is, for each thing that serving needs and neither the folder nor the request gives.
    # Training takes the robot and its statistics from the data, so it asks only for the `model.*` ones.
    missing: Mapping[str, str] = field(default_factory=dict)
    trained_on: Sequence[EpisodeRecord] = ()  # by earlier runs
    keeps_statistics: bool = True  # False where the authors' fine-tuning replaces them with the dataset's
    robot_settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by robot, over those of `model`
    caveats: Mapping[str, str] = field(default_factory=dict)  # by robot: a warning for a run that continues it
    trained_slots: Sequence[int] = ()  # besides those of `robots`

    # Only our own folders have these.
    folder: Path | None = None  # with the tokenizer and the frozen encoders
    sections: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # `data` and `training`, of its run
    own_episodes: Sequence[EpisodeRecord] = ()  # what that run trained on
    has_our_names: bool = False  # whether its tensors are named as our parameters are
    is_onnx: bool = False  # if it has graphs, and no weights that could be opened

    # Whoever opens the folder adds these.
    name: str = "random weights"
    family: Any = None  # the `Model` subclass. None if the files do not say
    request: Request = Request()
    open_weights: Callable[[], Any] | None = None
    foreign_type: str = ""  # what its config.json calls it, if that is no family of ours
    resumed: Any = None  # the `Checkpoint`, if the run continues from it
    is_backbone: bool = False  # if it is a model of another type, whose weights make only a part of the run's

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def network(self) -> dict[str, Any]:
        """The keys of `model` that hold for any robot."""
        return RobotKeys(self.family.config_class, self.model).others if self.family else {}

    @property
    def embodiments(self) -> list[Embodiment]:
        found = []
        for robot in self.robots:
            name = robot.embodiment
            settings = RobotKeys(self.family.config_class, self.model).of(name) | dict(
                self.robot_settings.get(name, {})
            )
            own = Embodiment(robot, self.family.robot_config_class(), statistics=self.statistics.get(name, {}))
            found.append(own.with_settings(settings))
        return found

    @property
    def slots_in_use(self) -> list[int]:
        return sorted({*self.trained_slots, *(own.slot for own in self.embodiments if own.slot is not None)})


class Published(Origin):
    """What a layout has read from a folder. A robot that it calls `UNNAMED` is matched by its widths and cameras."""


def unscaled(robot: Robot) -> Summaries:
    """For `Published.statistics` of a policy that scales nothing, and so comes with none."""
    return {kind: Summary.unknown(robot.width(kind)) for kind in ("state", "action") if robot.width(kind)}


def missing_settings(robot: Robot) -> dict[str, str]:
    """For `Published.missing`: what is still unknown of a robot that has no cameras, or no action width."""
    missing = {}
    if not robot.cameras:
        missing["robot.cameras"] = "the cameras' names, in the order that the policy was trained with"
    if not robot.action_dim:
        missing["robot.action_dim"] = "the width of the robot's action"
    return missing


class Layout(abc.ABC):
    name: ClassVar[str]  # for messages, and for `export --layout`

    @abc.abstractmethod
    def recognises(self, folder: Folder) -> bool:
        """Whether the folder holds this model in this layout. It is asked about every folder, so it reads little."""

    @abc.abstractmethod
    def read(self, folder: Folder, request: Request) -> Origin:
        """Reads the small files, and no weights. Whatever they ask for that we cannot honour is a `UserError`."""


@dataclass(frozen=True)
class Export:
    """What a layout writes from."""

    model: Any  # the `Model`, with its config, robots and tokenizer
    statistics: Statistics
    tensors: Mapping[str, LazyTensor]  # under the weight map's first names, with its tied and unused ones
    encoder_tensors: Callable[[str], Mapping[str, LazyTensor]]  # the same for a frozen encoder, by its name
    # Writes safetensors, one tensor at a time. With `sharded=True`, a large file becomes shards and an index.
    save_tensors: Callable[..., None]  # (path, tensors, sharded=False)
    destination: Path  # where the folder will be once it is complete, for settings that must name it
    embodiment: str | None = None  # the user's `robot.embodiment`

    def only_robot(self, layout: str) -> Robot:
        """For a layout that holds a single robot."""
        robots = self.model.robots
        require(
            self.embodiment or len(robots) == 1,
            f"The {layout} layout holds one robot. Add robot.embodiment=NAME, one of: {brief(robots)}.",
        )
        return robots[self.embodiment or next(iter(robots))]


class WritableLayout(Layout):
    @abc.abstractmethod
    def write(self, export: Export, folder: Path) -> None:
        """Fills an empty folder. It refuses what the layout cannot express before it writes any weights."""


def cannot_express(layout: str, what: str) -> UserError:
    return UserError(f"The {layout} layout cannot express {what}. Use --layout native, which `serve` takes.")


def refuse_faults(layout: str, faults: Mapping[str, Any]) -> None:
    """`faults` has each thing that the layout cannot express, and whether the policy has it."""
    for what, is_present in faults.items():
        if is_present:
            raise cannot_express(layout, what)
