"""Shows a policy recorded episodes, and keeps its actions beside the recorded ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from paddle_embodied.evaluation import holding
from paddle_embodied.evaluation.benchmark import Observation
from paddle_embodied.evaluation.rollout import PolicyAdapter


class Trial(NamedTuple):
    adapter: PolicyAdapter
    dataset: Any
    episodes: Sequence[int]
    name: str  # of the dataset
    kind: str  # of the episodes, such as "held-out episodes"


@dataclass(frozen=True)
class Replay:
    """The arrays have a row for each step of the episode."""

    episode: Any
    predicted: np.ndarray
    holding: np.ndarray
    chunk_starts: list[int]

    @property
    def errors(self) -> np.ndarray:
        return np.abs(self.predicted - self.episode.actions)

    @property
    def holding_errors(self) -> np.ndarray:
        return np.abs(self.holding - self.episode.actions)

    @property
    def chunks(self) -> list[slice]:
        return list(map(slice, self.chunk_starts, [*self.chunk_starts[1:], len(self.episode)]))


def observation_at(adapter: PolicyAdapter, episode: Any, step: int, last_call: int) -> dict[str, Any]:
    states = np.zeros((len(episode), 0)) if episode.states is None else episode.states
    seen = adapter.lookback.gather(step, episode.views, lambda steps: states[steps], last_call)
    recorded = Observation(seen["images"], seen["state"], episode.instructions[step])
    adapter.check(recorded, episode.actions.shape[1])
    return seen | adapter.translate(recorded, "")


def _replay(adapter: PolicyAdapter, episode: Any) -> Replay:
    """Where each chunk starts, the policy sees what was recorded up to there."""
    adapter.policy.reset(adapter.protocol.seed)
    chunks, starts, previous, step = [], [], -1, 0
    replan_steps = None if adapter.streams else adapter.protocol.replan_steps
    while step < len(episode):
        chunks.append(adapter.plan(observation_at(adapter, episode, step, previous))[:replan_steps])
        starts.append(step)
        previous, step = step, step + len(chunks[-1])
    poses = holding.poses(episode.actions, episode.states, *map(episode.dataset.joint_names, ("action", "state")))
    held = holding.holding_actions(episode.actions, poses, starts)
    return Replay(episode, np.concatenate(chunks)[: len(episode)], held, starts)


def replay(trial: Trial) -> list[Replay]:
    return [
        _replay(trial.adapter, trial.dataset.episode(id)) for id in tqdm(trial.episodes, unit="episode", disable=None)
    ]
