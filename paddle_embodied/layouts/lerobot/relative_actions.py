"""LeRobot's pair of steps that make actions offsets from the state, and add the state back."""

from collections.abc import Mapping, Sequence
from typing import Any

from paddle_embodied.core.errors import require
from paddle_embodied.core.layouts import cannot_express
from paddle_embodied.core.sample import Robot
from paddle_embodied.layouts.keys import Fields
from paddle_embodied.layouts.lerobot.steps import ABSOLUTE, LAYOUT, RELATIVE, Step, StoredStep

_CONFIG_KEYS = ("use_relative_actions", "relative_exclude_joints", "action_feature_names")
_STEP_KEYS = ("enabled", "exclude_joints", "action_names")  # the same three settings


def _relative_dimensions(width: int, excluded: Sequence[object], names: Sequence[object]) -> list[int]:
    """A dimension stays absolute if its name contains an excluded word, in any letter case."""
    words = [str(word).lower() for word in excluded if word]
    absolute = {index for index, name in enumerate(names) if any(word in str(name).lower() for word in words)}
    return [index for index in range(width) if index not in absolute]


def _read(
    fields: Fields, keys: Sequence[str], width: int, usually_excluded: Sequence[str] = ()
) -> tuple[list[int] | None, list[str]]:
    """The dimensions, or None if relative actions are off, and the joints' names."""
    is_enabled = fields.take(keys[0], False)
    excluded, names = fields.take_as(keys[1], list, usually_excluded), fields.take_as(keys[2], list, [])
    return _relative_dimensions(width, excluded, names) if is_enabled else None, list(map(str, names))


def read_dimensions(
    config: Fields, steps: Mapping[str, StoredStep] | None, width: int
) -> tuple[list[int], tuple[str, ...]]:
    """The dimensions that are offsets, and the joints' names if the folder has them.

    If the folder has `steps`, LeRobot runs those, whatever the config says.
    """
    dims, names = _read(config, _CONFIG_KEYS, width, ["gripper"])
    if steps is not None:
        dims, own = _read(steps[RELATIVE].config, _STEP_KEYS, width) if RELATIVE in steps else (None, [])
        names, is_undone = own or names, ABSOLUTE in steps and bool(steps[ABSOLUTE].config.take("enabled", False))
        require(
            is_undone == (dims is not None),
            f"The policy of {config.where} enables only one of the steps {RELATIVE} and {ABSOLUTE}. Save its "
            "processors again.",
        )
    are_made_up = all(name in (f"relative_{index}", f"absolute_{index}") for index, name in enumerate(names))
    return dims or [], () if are_made_up or len(set(names)) != width else tuple(names)


def written_steps(dims: Sequence[int], robot: Robot) -> dict[str, Step]:
    """LeRobot picks dimensions by name. Where the robot's own names cannot pick these, each is named for what it is."""
    if dims and robot.state_dim < robot.action_dim:
        raise cannot_express(LAYOUT, "model.relative_action_dims for a robot whose state is narrower than its action")
    names = list(robot.action_names)
    excluded = [name for index, name in enumerate(names) if index not in dims]
    if not dims:
        excluded = ["gripper"]  # LeRobot's default
    elif _relative_dimensions(robot.action_dim, excluded, names) != sorted(dims):
        names = [f"{'relative' if index in dims else 'absolute'}_{index}" for index in range(robot.action_dim)]
        excluded = ["absolute", "gripper"]  # a fine-tune in LeRobot takes its dataset's names, and then the default
    settings = dict(zip(_STEP_KEYS, (bool(dims), excluded, names or None), strict=True))
    return {RELATIVE: Step(settings), ABSOLUTE: Step({"enabled": bool(dims)})}


def written_settings(step: Step) -> dict[str, Any]:
    """The same, for the policy's config."""
    return {name: step.config[key] for name, key in zip(_CONFIG_KEYS, _STEP_KEYS, strict=True)}
