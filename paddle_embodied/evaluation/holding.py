"""The baseline that a policy must beat: standing still."""

from collections.abc import Sequence

import numpy as np


def poses(
    actions: np.ndarray, states: np.ndarray | None, action_names: Sequence[str], state_names: Sequence[str]
) -> np.ndarray:
    """At each step, the action that commands the present pose: from the state if it has the action's joints, and else
    the action before."""
    if states is not None and action_names and set(action_names) <= set(state_names):
        return states[:, [state_names.index(name) for name in action_names]]
    if states is not None and states.shape == actions.shape:
        return states
    return np.concatenate([actions[:1], actions[:-1]])


def holding_actions(actions: np.ndarray, poses: np.ndarray, chunk_starts: Sequence[int]) -> np.ndarray:
    """Of a policy that stands still in each chunk. That is the pose if actions are targets, and zero if they are moves.
    Nothing says which they are, so the one that fits the recording better counts."""
    starts = np.repeat(chunk_starts, np.diff([*chunk_starts, len(actions)]))
    return min(poses[starts], np.zeros_like(actions), key=lambda held: np.abs(actions - held).mean())
