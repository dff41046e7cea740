"""A policy is a network and one `Embodiment` for each robot."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from typing_extensions import Self

from paddle_embodied.core.config_files import merge
from paddle_embodied.core.errors import UserError, unknown
from paddle_embodied.core.sample import Robot, Transform
from paddle_embodied.core.settings import build
from paddle_embodied.robots.conventions import Conventions
from paddle_embodied.robots.statistics import Summaries

JointGroups = dict[str, tuple[int, int]]  # name -> start, end


def side_by_side(widths: Mapping[str, int]) -> JointGroups:
    ends = itertools.accumulate(widths.values())
    return {name: (end - width, end) for (name, width), end in zip(widths.items(), ends, strict=True)}


def groups_or_whole(groups: Mapping[str, tuple[int, int]], width: int, name: str) -> JointGroups:
    """The groups if they cover all columns, and else one group of that name."""
    covered = {column for start, end in groups.values() for column in range(start, end)}
    return dict(groups) if covered == set(range(width)) else {name: (0, width)}


@dataclass(frozen=True, kw_only=True)
class RobotConfig:
    """The settings that name a robot's columns or cameras. They pass to a later run only for that robot.

    A family declares its keys in a subclass, with `setting(..., robot=True)`. Its model config inherits from that
    subclass too, so that users write them under `model:`.
    """

    camera_aliases: ClassVar[Mapping[str, str]] = {}  # a folder's name for a camera -> the usual one in datasets
    relative_setting: ClassVar[str] = "model.relative_action_dims"  # for messages

    def updated(self, keys: Mapping[str, Any]) -> Self:
        return build(type(self), merge(dataclasses.asdict(self), keys), "model")

    def known_as(self) -> str | None:
        """The robot's name in published checkpoints, if the settings give one."""
        return None

    def transforms(self, robot: Robot) -> list[Transform]:
        """Steps that change what states and actions mean. They raise a `UserError` if the robot does not fit."""
        return []

    def width(self, robot: Robot, kind: str) -> int:
        """The columns of the network's "state" or "action" that the robot fills."""
        return robot.width(kind)

    def predicted_columns(self, robot: Robot) -> Sequence[int]:
        """The columns of the robot's action that a predicted chunk has, in order."""
        return range(robot.action_dim)

    def joint_groups(self, robot: Robot, kind: str) -> JointGroups:
        """Named parts of the "state" or the "action". Together they have every column that the policy uses."""
        return groups_or_whole(robot.groups(kind), robot.width(kind), kind)

    def with_relative_actions(self, robot: Robot) -> Self:
        """For `data.relative_actions`. Columns that are already chosen stay."""
        raise UserError("This model cannot take data.relative_actions. It has no model.relative_action_dims.")

    def carried_to(self, robot: Robot, known: Robot, given: Mapping[str, Any]) -> Self | None:
        """These settings of a checkpoint's robot, for the data's. None if the data's columns cannot be the same."""
        return self if (robot.state_dim, robot.action_dim) == (known.state_dim, known.action_dim) else None


@dataclass(frozen=True)
class Embodiment:
    robot: Robot
    config: RobotConfig = RobotConfig()
    slot: int | None = None  # which set of weights is the robot's own, in a family that has several
    statistics: Summaries = field(default_factory=dict)  # taken after `transforms`

    @property
    def name(self) -> str:
        return self.robot.embodiment

    @property
    def predicted_columns(self) -> Sequence[int]:
        return self.config.predicted_columns(self.robot)

    @property
    def settings(self) -> dict[str, Any]:
        """As a checkpoint stores them."""
        return dataclasses.asdict(self.config) | {"slot": self.slot}

    def transforms(self) -> list[Transform]:
        return self.config.transforms(self.robot)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_conventions(self, beneath: Conventions, above: Conventions = Conventions()) -> Self:  # noqa: B008
        conventions = above.over(self.robot.conventions).over(beneath)
        return self.replace(robot=dataclasses.replace(self.robot, conventions=conventions))

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """`settings` are keys of its config, and `slot`."""
        own = {key: value for key, value in settings.items() if key not in ("slot", "first_slot")}
        slot = self.slot if settings.get("slot") is None else settings["slot"]
        return self.replace(config=self.config.updated(own), slot=slot)


class RobotKeys:
    """The keys of a `model:` section that belong to robots, as their declarations say. See `setting`."""

    def __init__(self, config_class: type, values: Mapping[str, Any]) -> None:
        self._shared: dict[str, Any] = {}
        self._by_name: dict[str, tuple[str, Mapping[str, Any]]] = {}  # setting -> the robot's key, and its values
        self.others = dict(values)
        for item in dataclasses.fields(config_class):
            if (key := item.metadata.get("robot")) and item.name in values:
                # Where the free slots start holds for later robots too.
                value = values[item.name] if key == "first_slot" else self.others.pop(item.name)
                if item.default is dataclasses.MISSING:
                    self._by_name[item.name] = key, value
                else:
                    self._shared |= _as_keys(item.name if key is True else key, value)

    def named(self, name: str) -> dict[str, Any]:
        """Those that are set for this robot by its name."""
        parts = [_as_keys(key, values[name]) for key, values in self._by_name.values() if name in values]
        return {key: value for part in parts for key, value in part.items()}

    def of(self, name: str) -> dict[str, Any]:
        """All that hold for this robot. A whole entry under its name takes the place of the shared keys."""
        has_entry = any(key == "*" and name in values for key, values in self._by_name.values())
        return ({} if has_entry else self._shared) | self.named(name)

    def check_names(self, names: Collection[str]) -> None:
        for setting_name, (_, values) in self._by_name.items():
            for name in values.keys() - set(names):
                raise unknown(f"embodiment in model.{setting_name}:", name, names)


def _as_keys(key: str, value: Any) -> dict[str, Any]:
    return dict(value) if key == "*" else {key: value}
