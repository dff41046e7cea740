"""Resolves a robot's settings against its dataset: its slot, its joint groups and how they are scaled."""

from collections.abc import Iterable, Mapping, Sequence

from paddle_embodied.core.errors import brief, require, unknown
from paddle_embodied.core.sample import Robot, Transform
from paddle_embodied.core.statistics import Summary
from paddle_embodied.models._groot.config import PUBLISHED_SLOTS, EmbodimentConfig, GrootConfig
from paddle_embodied.transforms.joint_groups import POSE_WIDTH, ChooseColumns, ColumnScaling, RelativePose, ScaleGroups
from paddle_embodied.transforms.vectors import RelativeActions

NEW_TAG = "new_embodiment"


class Groups:
    """The named runs of columns in a state or an action, and which columns the model sees."""

    def __init__(
        self, what: str, width: int, named: Mapping[str, tuple[int, int]], chosen: Sequence[str] | None
    ) -> None:
        self.what, self.named = what, named
        for name, (start, end) in named.items():
            require(0 <= start < end <= width, f"The {what}: '{name}' is [{start}, {end}], of {width} columns.")
        self.columns = tuple(range(width)) if chosen is None else self.stored(chosen)
        require(len(set(self.columns)) == len(self.columns), f"The {what}: {brief(chosen or ())} share a column.")
        self.is_whole = self.columns == tuple(range(width))

    def stored(self, names: Iterable[str]) -> tuple[int, ...]:
        """The groups' columns in the dataset."""
        for name in (names := list(names)):
            if name not in self.named:
                raise unknown(f"group in the {self.what}:", name, self.named)
        return tuple(column for name in names for column in range(*self.named[name]))

    def places(self, names: Sequence[str]) -> tuple[int, ...]:
        """Their columns in what the model sees."""
        stored = self.stored(names)
        require(set(stored) <= set(self.columns), f"The {self.what}: {brief(names)} must be among the groups in use.")
        require(len(set(stored)) == len(stored), f"The {self.what}: {brief(names)} share a column.")
        return tuple(map(self.columns.index, stored))


class Embodiment:
    def __init__(self, robot: Robot, config: GrootConfig, tag: str | None, slot: int) -> None:
        self.name, self.tag, self.slot, self.scaling = robot.embodiment, tag, slot, config.scaling
        self.settings = own = settings_of(robot.embodiment, config)
        self.horizon = own.horizon or config.action_horizon
        require(
            self.horizon <= config.action_horizon,
            f"'{self.name}' has a horizon of {self.horizon}, and model.action_horizon is {config.action_horizon}.",
        )
        state_groups, action_groups = robot.state_groups | own.state_columns, robot.action_groups | own.action_columns
        self.state = Groups(f"state of '{self.name}'", robot.state_dim, state_groups, own.state_groups)
        self.action = Groups(f"action of '{self.name}'", robot.action_dim, action_groups, own.action_groups)
        require(self.action.columns, f"'{self.name}' needs at least one of its action_groups.")
        self.relative_groups = (*own.relative, *own.relative_poses)
        self.relative = self.action.places(self.relative_groups)
        stray = set(own.relative_to) - set(self.relative_groups)
        require(not stray, f"relative_to of '{self.name}' names {brief(sorted(stray))}, which is not relative.")
        self.mean_std_state = self.state.places(own.mean_std_state)
        self.mean_std_action = self.action.places(own.mean_std_action)
        self.state_width = len(self.state.columns) + len(self.state.places(own.sin_cos_state))
        self.action_width = len(self.action.columns)
        self.steps = self._steps()

    def _reference(self, group: str) -> tuple[int, ...]:
        """The state columns that an action group is relative to."""
        name = self.settings.relative_to.get(group, group)
        require(
            name in self.state.named,
            f"The action group '{group}' of '{self.name}' is relative to the state group '{name}', and the state has "
            f"{brief(self.state.named)}. Name one of these in relative_to, or add it with state_columns.",
        )
        columns, width = self.state.stored([name]), len(self.action.stored([group]))
        require(len(columns) == width, f"The action group '{group}' has {width} columns, and '{name}' {len(columns)}.")
        return columns

    def _steps(self) -> list[Transform]:
        own = self.settings
        steps: list[Transform] = [RelativeActions(self.action.stored([n]), self._reference(n)) for n in own.relative]
        for group in own.relative_poses:
            columns = self._reference(group)
            require(len(columns) == POSE_WIDTH, f"The pose '{group}' must have 9 columns, not {len(columns)}.")
            steps.append(RelativePose(self.action.named[group][0], columns[0]))
        if self.state.is_whole and self.action.is_whole:
            return steps
        return [ChooseColumns(self.state.columns, self.action.columns, tuple(steps))]

    def scale(self, summaries: Mapping[str, Summary]) -> ScaleGroups:
        """Offsets grow along the horizon, so relative groups have a range for each step. It is always min to max."""
        actions = ColumnScaling.fit(summaries["action"], self.scaling, self.mean_std_action)
        if self.relative:
            by_step = ColumnScaling.fit(summaries["action_by_step"], "min_max", self.mean_std_action)
            actions = actions.with_columns(self.relative, by_step)
        state = ColumnScaling.fit(summaries["state"], self.scaling, self.mean_std_state) if self.state.columns else None
        angles = [self.state.places([name]) for name in self.settings.sin_cos_state]
        return ScaleGroups(state, actions, tuple((places[0], places[-1] + 1) for places in angles))


def settings_of(name: str, config: GrootConfig) -> EmbodimentConfig:
    return config.embodiments.get(name, config.embodiment)


def resolve(robots: Mapping[str, Robot], config: GrootConfig, published: Mapping[str, int]) -> dict[str, Embodiment]:
    """Robots with no tag or slot take the slot for new embodiments, then those unused, in the order of their names."""
    for name in config.embodiments:
        if name not in robots:
            raise unknown("robot in model.embodiments:", name, robots)
    count = config.head.slots
    known = published if count >= PUBLISHED_SLOTS else {}  # a smaller head cannot hold the published weights
    tags, slots = {}, {}
    for name in sorted(robots):
        own = settings_of(name, config)
        tags[name] = tag = own.tag or (name if name in published else None)
        if own.slot is not None or tag in known:
            slots[name] = known[str(tag)] if own.slot is None else own.slot
        elif tag is not None and known:
            raise unknown("embodiment tag (for one of your own, set its slot too):", tag, known)
    spare = [slot for slot in range(count) if slot not in known.values()]
    free = [slot for slot in ([known[NEW_TAG]] if known else []) + spare if slot not in slots.values()]
    unplaced = [name for name in sorted(robots) if name not in slots]
    require(len(unplaced) <= len(free), f"{len(robots)} robots need more slots. Raise model.head.slots ({count}).")
    slots |= dict(zip(unplaced, free, strict=False))
    for name, slot in slots.items():
        require(slot < count, f"'{name}' asks for slot {slot}, and model.head.slots is {count}.")
        sharing = [other for other in slots if slots[other] == slot]
        require(len(sharing) == 1, f"{brief(sharing)} share slot {slot}. Give each its own in model.embodiments.")
        if tags[name] is None and slot == known.get(NEW_TAG):
            tags[name] = NEW_TAG
    return {name: Embodiment(robot, config, tags[name], slots[name]) for name, robot in robots.items()}
