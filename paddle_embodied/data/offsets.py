"""Checks that the actions which become offsets from the state are positions of the same joints."""

import logging
from collections.abc import Sequence

import numpy as np

from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.sample import Robot
from paddle_embodied.data.dimensions import Dimensions
from paddle_embodied.data.windows import Part

logger = logging.getLogger(__name__)

_MOST_FRAMES = 2_000_000  # beyond these, evenly spaced episodes are looked at
_UNEXPLAINED = 0.8  # the offsets' deviation over the actions'. That of positions is rarely above 0.3
_HARMFUL = 3  # the same ratio. A hand's commands, which its fingers follow only loosely, stay below it
_NOISE = 0.05  # of the usual deviation of the robot's joints
_FAR = 3  # deviations
_JUMP = 0.75  # of a column's range, in one step
_SUDDEN = 20  # times the mean step


def check_offsets(
    robot: Robot, pairs: Sequence[tuple[int, int]], parts: Sequence[Part], setting: str, are_guessed: bool
) -> None:
    """`pairs` are columns of the action and of the state. Unless the user chose them, harmful ones are an error."""
    columns, references = (list(own) for own in zip(*pairs, strict=True))
    episodes = [(part.scan, episode) for part in parts for episode in part.episodes]
    stride = -(-sum(scan.dataset.lengths[episode] for scan, episode in episodes) // _MOST_FRAMES)
    actions, states = (
        [np.asarray(scan.rows(name, episode))[:, chosen] for scan, episode in episodes[::stride]]
        for name, chosen in (("actions", columns), ("states", references))
    )
    steps = np.concatenate([np.abs(np.diff(rows, axis=0, prepend=rows[:1])) for rows in actions])
    action, state = (np.concatenate(rows, dtype=np.float64) for rows in (actions, states))
    offset, deviation = action - state, action.std(0)
    motion = np.maximum(deviation, state.std(0))
    usual = np.median(motion[motion >= 0.01 * motion.max()])  # of the joints that move
    is_unrelated = offset.std(0) > np.maximum(_UNEXPLAINED * deviation, _NOISE * usual) + 1e-6

    def named(mask: np.ndarray) -> str:
        dims = [column for column, is_faulty in zip(columns, mask, strict=True) if is_faulty]
        return f"dimensions {brief(dims, 64)} of '{robot.embodiment}'"

    wrong = _wrong_joints(robot, pairs)
    require(
        not wrong,
        f"Relative actions would subtract {brief(wrong, 3)} in '{robot.embodiment}'. Order the state with "
        f"data.state_names, or change {setting}.",
    )
    if is_unrelated.any():
        moves = deviation > 1e-6
        ratio = np.max(offset.std(0)[is_unrelated & moves] / deviation[is_unrelated & moves], initial=0)
        growth = f"up to {ratio:.3g} times as much as they do" if ratio else "although they never change"
        is_harmful = ratio > _HARMFUL or 2 * np.sum(is_unrelated & moves) > moves.sum()
        mend = "Leave data.relative_actions out" if are_guessed else f"Set {setting}=[]"
        message = (
            f"Action {named(is_unrelated)} do not follow the state: as relative actions they would vary "
            f"{growth}. They may be moves, speeds, or other joints or units. "
            + (f"{mend}." if is_unrelated.all() else f"Choose only {named(~is_unrelated)} with {setting}.")
        )
        require(not (are_guessed and is_harmful), message)
        logger.warning(message)
    is_far = ~is_unrelated & (np.abs(offset.mean(0)) > _FAR * np.maximum(deviation, usual) + 1e-6)
    jumps = ~is_unrelated & (steps.max(0) > np.maximum(_JUMP * np.ptp(action, axis=0), _SUDDEN * steps.mean(0)))
    jumps &= deviation > _NOISE * usual
    doubts = {
        "lie far from the state, as if their zero were another": is_far,
        "jump across their range in one step, as a gripper or an angle that wraps around does": jumps,
    }
    for doubt, mask in doubts.items():
        if mask.any():
            logger.warning(f"The relative actions in {named(mask)} {doubt}. {setting} chooses the relative ones.")


def _wrong_joints(robot: Robot, pairs: Sequence[tuple[int, int]]) -> list[str]:
    """Where the state has the action's joint, in another place. Names that differ altogether say nothing."""
    actions, states = Dimensions(robot.action_names).joints, Dimensions(robot.state_names).joints
    return [
        f"the state's {robot.state_names[reference]} from the action's {robot.action_names[column]}"
        for column, reference in (pairs if actions and states else ())
        if actions[column] in states and actions[column] != states[reference]
    ]
