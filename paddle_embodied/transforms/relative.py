"""Which of a robot's action dimensions are learnt as offsets from the state."""

import dataclasses
import re
from dataclasses import dataclass

from typing_extensions import Self

from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Robot, Transform
from paddle_embodied.core.settings import setting
from paddle_embodied.robots.embodiment import RobotConfig
from paddle_embodied.transforms.vectors import RelativeActions

_GRIPPER = re.compile(r"gripper", re.IGNORECASE)


def is_gripper(name: str) -> bool:
    return bool(_GRIPPER.search(name))


def relative_dims(robot: Robot, setting: str) -> tuple[int, ...]:
    """All but the grippers, which are known by their names. `setting` is the family's own way to choose others."""
    name = robot.embodiment
    grippers = {dim for dim, joint in enumerate(robot.action_names) if is_gripper(joint)}
    grippers |= {dim for group, span in robot.action_groups.items() if is_gripper(group) for dim in range(*span)}
    dims = tuple(dim for dim in range(robot.action_dim) if dim not in grippers)
    require(dims, f"data.relative_actions does nothing for '{name}', whose actions are all grippers. Leave it out.")
    require(
        dims[-1] < robot.state_dim,
        f"data.relative_actions needs a state that starts with the action's joints, and '{name}' has "
        f"{robot.state_dim} state and {robot.action_dim} action dimensions. Check data.state_keys, or set {setting}.",
    )
    return dims


@dataclass(frozen=True, kw_only=True)
class RelativeJoints(RobotConfig):
    """The robot settings of a family that can learn offsets."""

    relative_action_dims: tuple[int, ...] = setting(
        (), "Action dimensions learnt as offsets from the state.", robot=True
    )

    def transforms(self, robot: Robot) -> list[Transform]:
        return [RelativeActions.of(self.relative_action_dims, robot)] if self.relative_action_dims else []

    def with_relative_actions(self, robot: Robot) -> Self:
        dims = self.relative_action_dims or relative_dims(robot, self.relative_setting)
        return dataclasses.replace(self, relative_action_dims=dims)
