"""How GR00T sees one robot: its tag, its joint groups and how they are scaled."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from typing_extensions import Self

from paddle_embodied.core.errors import brief, require, unknown
from paddle_embodied.core.sample import Robot, Transform
from paddle_embodied.core.settings import setting
from paddle_embodied.robots.embodiment import JointGroups, RobotConfig, groups_or_whole, side_by_side
from paddle_embodied.robots.scaling import Scale, Scaling
from paddle_embodied.robots.statistics import Summaries
from paddle_embodied.transforms.joint_groups import POSE_WIDTH, ChooseColumns, RelativePose, SinesAndCosines
from paddle_embodied.transforms.relative import is_gripper, relative_dims
from paddle_embodied.transforms.vectors import Normalize, RelativeActions

NEW_TAG = "new_embodiment"


@dataclass(frozen=True)
class Tags:
    """NVIDIA's names for robots, with their slots."""

    first: Mapping[str, int]  # a robot that is named like one of these takes its slot
    added_later: Mapping[str, int] = field(default_factory=dict)  # these count only where `tag` names them

    @property
    def slots(self) -> dict[str, int]:
        return {**self.first, **self.added_later}


class Groups:
    """The named runs of columns in a state or an action, and which columns the model sees."""

    def __init__(
        self, what: str, width: int, named: Mapping[str, tuple[int, int]], chosen: Sequence[str] | None
    ) -> None:
        self.what, self.named, self.chosen = what, named, chosen
        for name, (start, end) in named.items():
            require(0 <= start < end <= width, f"The {what}: '{name}' is [{start}, {end}], of {width} columns.")
        self.columns = tuple(range(width)) if chosen is None else self.stored(chosen)
        require(len(set(self.columns)) == len(self.columns), f"The {what}: {brief(chosen or ())} share a column.")
        self.is_whole = self.columns == tuple(range(width))

    def in_use(self, name_of_whole: str) -> JointGroups:
        if self.chosen is None:
            return groups_or_whole(self.named, len(self.columns), name_of_whole)
        return {name: self.named[name] for name in self.chosen}

    def stored(self, names: Iterable[str]) -> tuple[int, ...]:
        """The groups' columns in the dataset."""
        names = list(names)
        for name in names:
            if name not in self.named:
                raise unknown(f"group in the {self.what}:", name, self.named)
        return tuple(column for name in names for column in range(*self.named[name]))

    def places(self, names: Sequence[str]) -> tuple[int, ...]:
        """Their columns in what the model sees."""
        stored = self.stored(names)
        require(set(stored) <= set(self.columns), f"The {self.what}: {brief(names)} must be among the groups in use.")
        require(len(set(stored)) == len(stored), f"The {self.what}: {brief(names)} share a column.")
        return tuple(map(self.columns.index, stored))

    def mask(self, names: Sequence[str]) -> np.ndarray:
        return np.isin(np.arange(len(self.columns)), self.places(names))


@dataclass(frozen=True)
class EmbodimentConfig(RobotConfig):
    """How the model sees one robot. Groups are those of the dataset's `meta/modality.json`."""

    tag: str | None = setting(None, "Its name in NVIDIA's checkpoints, which picks its slot and statistics.")
    slot: int | None = setting(
        None, "Which set of encoders and decoder it uses. Unset: the tag's, or a free one.", least=0
    )
    horizon: int | None = setting(None, "Actions learnt and returned. Unset: model.action_horizon.", least=1)
    frames: tuple[int, ...] = setting(
        (0,), "The steps whose frames it sees, such as [-15, 0]. The last is the present."
    )
    state_columns: dict[str, tuple[int, int]] = setting({}, "Names state groups, as name: [start, end].")
    action_columns: dict[str, tuple[int, int]] = setting({}, "Names action groups, likewise.")
    state_groups: tuple[str, ...] | None = setting(None, "State groups to use, in order. Unset: every column.")
    action_groups: tuple[str, ...] | None = setting(None, "Action groups to learn, in order. Unset: every column.")
    relative: tuple[str, ...] = setting((), "Action groups learnt as offsets from the state.")
    relative_poses: tuple[str, ...] = setting((), "Action groups (x, y, z, 6-D rotation) learnt in the hand's frame.")
    relative_to: dict[str, str] = setting({}, "The state group of a relative action group, if it has another name.")
    mean_std_state: tuple[str, ...] = setting((), "State groups scaled by mean and deviation.")
    mean_std_action: tuple[str, ...] = setting((), "Action groups scaled by mean and deviation.")
    sin_cos_state: tuple[str, ...] = setting((), "State groups given as sines and cosines, which doubles their width.")
    libero_gripper: bool = setting(False, "Return the last action as LIBERO takes it: -1 if it is above 0.5, else 1.")

    camera_aliases: ClassVar[Mapping[str, str]] = {"wrist_image": "image2"}  # as in LeRobot's LIBERO datasets
    relative_setting: ClassVar[str] = "model.embodiment.relative"

    def __post_init__(self) -> None:
        require(
            self.frames[-1:] == (0,) and list(self.frames) == sorted(self.frames),
            f"model.embodiment.frames must rise to 0, as [-15, 0] does, and is {list(self.frames)}.",
        )

    def known_as(self) -> str | None:
        return self.tag

    def updated(self, keys: Mapping[str, Any]) -> Self:
        """A group that is no longer relative loses its reference."""
        own = super().updated(keys)
        if "relative_to" in keys:
            return own
        return dataclasses.replace(
            own, relative_to={a: b for a, b in own.relative_to.items() if a in own.relative_groups}
        )

    @property
    def relative_groups(self) -> tuple[str, ...]:
        return *self.relative, *self.relative_poses

    def groups(self, robot: Robot, kind: str) -> Groups:
        named, chosen = robot.groups(kind) | getattr(self, f"{kind}_columns"), getattr(self, f"{kind}_groups")
        return Groups(f"{kind} of '{robot.embodiment}'", robot.width(kind), named, chosen)

    def width(self, robot: Robot, kind: str) -> int:
        groups = self.groups(robot, kind)
        return len(groups.columns) + len(groups.places(self.sin_cos_state if kind == "state" else ()))

    def predicted_columns(self, robot: Robot) -> Sequence[int]:
        return sorted(self.groups(robot, "action").columns)

    def joint_groups(self, robot: Robot, kind: str) -> JointGroups:
        return self.groups(robot, kind).in_use(kind)

    def transforms(self, robot: Robot) -> list[Transform]:
        name, state, action = robot.embodiment, self.groups(robot, "state"), self.groups(robot, "action")
        require(action.columns, f"'{name}' needs at least one of its action_groups.")
        relative, last = action.places(self.relative_groups), len(action.columns) - 1
        state.places(self.mean_std_state), action.places(self.mean_std_action)  # noqa: B018  (they check the names)
        stray = set(self.relative_to) - set(self.relative_groups)
        require(not stray, f"relative_to of '{name}' names {brief(sorted(stray))}, which is not relative.")
        require(
            not self.libero_gripper or (action.columns[last] == max(action.columns) and last not in relative),
            f"libero_gripper needs the last action of '{name}' to stay last, and not be relative.",
        )
        steps: list[Transform] = []
        for group in self.relative_groups:
            columns, reference = action.stored([group]), self._reference(group, state, action)
            is_pose = group in self.relative_poses
            require(
                not is_pose or len(columns) == POSE_WIDTH,
                f"The pose '{group}' must have 9 columns, not {len(columns)}.",
            )
            steps.append(RelativePose(columns[0], reference[0]) if is_pose else RelativeActions(columns, reference))
        return (
            steps
            if state.is_whole and action.is_whole
            else [ChooseColumns(state.columns, action.columns, tuple(steps))]
        )

    def _reference(self, group: str, state: Groups, action: Groups) -> tuple[int, ...]:
        """The state columns that an action group is relative to."""
        name = self.relative_to.get(group, group)
        require(
            name in state.named,
            f"The group '{group}' in the {action.what} is relative to the state group '{name}', and the state has "
            f"{brief(state.named)}. Name one of these in relative_to, or add it with state_columns.",
        )
        columns, width = state.stored([name]), len(action.stored([group]))
        require(len(columns) == width, f"The action group '{group}' has {width} columns, and '{name}' {len(columns)}.")
        return columns

    def scale(self, robot: Robot, summaries: Summaries, part: str, mode: Scaling) -> tuple[Scale, np.ndarray]:
        """Of one of the summaries, with the mask of the columns that are scaled by a range."""
        kind, summary = part.removesuffix("_by_step"), summaries[part]
        by_deviation = self.groups(robot, kind).mask(getattr(self, f"mean_std_{kind}"))
        scale = summary.scale(mode)
        return scale.replacing(by_deviation, summary.scale("mean_std")) if by_deviation.any() else scale, ~by_deviation

    def scaling(self, robot: Robot, summaries: Summaries, mode: Scaling, clips: bool) -> list[Transform]:
        """Offsets grow along the horizon, so relative groups have a range for each step. It is always min to max."""
        actions, has_range = self.scale(robot, summaries, "action", mode)
        if self.relative_groups:
            by_step, _ = self.scale(robot, summaries, "action_by_step", "min_max")
            actions = actions.replacing(self.groups(robot, "action").mask(self.relative_groups), by_step)
        # GR00T clips every target, even those scaled by mean and deviation. Predictions always keep to their range.
        normalize = Normalize(None, actions, np.inf, 1 if clips else np.inf, np.where(has_range, 1, np.inf))
        groups = self.groups(robot, "state")
        if not groups.columns:
            return [normalize]
        (state, has_range), is_angle = self.scale(robot, summaries, "state", mode), groups.mask(self.sin_cos_state)
        limit = np.where(has_range & ~is_angle & clips, 1, np.inf)
        angles = [groups.places([name]) for name in self.sin_cos_state]
        return [
            dataclasses.replace(
                normalize, state=state.replacing(is_angle, Scale.identity(len(limit))), state_limit=limit
            ),
            SinesAndCosines(tuple((places[0], places[-1] + 1) for places in angles)),
        ]

    def with_relative_actions(self, robot: Robot) -> Self:
        """Every group becomes relative, apart from the grippers."""
        if self.relative_groups:
            return self
        states, actions = (self.groups(robot, kind).named for kind in ("state", "action"))
        widths = _widths(states)
        used = {name: actions[name] for name in self.action_groups or actions if not is_gripper(name)}
        if paired := [name for name, (start, end) in used.items() if widths.get(name) == end - start]:
            return self.updated({"relative": paired})
        # Without such groups, each run of joints between the grippers becomes one.
        dims, groups, start = relative_dims(robot, self.relative_setting), {}, 0
        for is_joint, run in itertools.groupby(range(robot.action_dim), dims.__contains__):
            end = start + len(list(run))
            groups[f"{'joints' if is_joint else 'gripper'}_{start}"], start = (start, end), end
        shared = {name: span for name, span in groups.items() if span[1] <= robot.state_dim}
        relative = [name for name in groups if not is_gripper(name)]
        return self.updated({"action_columns": groups, "state_columns": shared, "relative": relative})

    def carried_to(self, robot: Robot, known: Robot, given: Mapping[str, Any]) -> Self | None:
        """Finds the known robot's groups in the data: by their names, or else by their places."""
        found: dict[str, Any] = {}
        for kind in ("state", "action"):
            own, is_as_wide = self.groups(known, kind), robot.width(kind) == known.width(kind)
            if own.chosen == () or (is_as_wide and robot.groups(kind) == known.groups(kind)):
                continue
            wanted, named = own.in_use(""), robot.groups(kind) | given.get(f"{kind}_columns", {})
            is_in_order = own.chosen or wanted == side_by_side(_widths(wanted))
            if is_in_order and _widths(wanted).items() <= _widths(named).items():
                found |= {f"{kind}_groups": tuple(wanted), f"{kind}_columns": given.get(f"{kind}_columns", {})}
            elif is_as_wide:
                found[f"{kind}_columns"] = dict(own.named)
            else:
                return None
        return dataclasses.replace(self, **found)


def _widths(groups: Mapping[str, Sequence[int]]) -> dict[str, int]:
    return {name: end - start for name, (start, end) in groups.items()}
