"""How a robot's data relates to a benchmark's own images and actions. Evaluation applies these by itself."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from typing_extensions import Self

from paddle_embodied.core.settings import setting

if TYPE_CHECKING:  # `--help` reads this module, and must not wait for NumPy
    from paddle_embodied.robots.statistics import Summary

Flip = Literal["none", "vertical", "horizontal", "both"]
Gripper = Literal["native", "openness", "closedness"]
Pose = Literal["native", "ee6d"]
GRIPPER_HELP = "`native`: as the simulator takes it. `openness`: 0 is closed and 1 open. `closedness`: the reverse."
POSE_HELP = "`native`: the benchmark's own state and action. `ee6d`: X-VLA's 20 numbers of absolute hand poses."
FROM_START_HELP = "Whether the policy gives hand poses as offsets from those at the start of the episode."

_ONE_ARM_WIDTH = 7  # a move, a turn and then the gripper
_ROUNDING = 0.01


@dataclass(frozen=True)
class Conventions:
    """Each is None where it is not known, and the benchmark's default then holds."""

    gripper: Gripper | None = setting(None, GRIPPER_HELP)
    flip: Flip | None = setting(None, "How training mirrored the dataset's frames. Unset: `data.flip`.")
    pose: Pose | None = setting(None, POSE_HELP)
    poses_from_start: bool | None = setting(None, FROM_START_HELP)
    replan_steps: int | None = setting(None, "Actions to run from each chunk.", least=1)

    def over(self, other: Self) -> Self:
        """These, with `other`'s values where these are not known."""
        return dataclasses.replace(other, **{name: value for name, value in vars(self).items() if value is not None})


def shown_by_data(flip: Flip, summaries: Mapping[str, "Summary"]) -> Conventions:
    """What follows from `data.flip` and from a robot's statistics."""
    gripper = _gripper_shown_by(summaries["action"]) if "action" in summaries else None
    return Conventions(gripper=gripper, flip=None if flip == "none" else flip)


def _gripper_shown_by(actions: "Summary") -> Gripper | None:
    """Simulators take -1 to 1. Every common copy of their data that runs from 0 to 1 has 1 for open."""
    if actions.min.shape != (_ONE_ARM_WIDTH,):
        return None
    low, high = actions.min[-1], actions.max[-1]
    if math.isnan(low):  # a published policy may have only the quantiles
        low, high = actions.q01[-1], actions.q99[-1]
    if -1 - _ROUNDING <= low < -0.5 and high <= 1 + _ROUNDING:
        return "native"
    if -_ROUNDING <= low < 0.5 < high <= 1 + _ROUNDING:
        return "openness"
    return None
