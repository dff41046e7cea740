"""Why a policy's actions differ from the recorded ones: what it attends to, and the usual faults."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_embodied.core.sample import seeded
from paddle_embodied.evaluation.replaying import Replay, Trial, observation_at

PROBED_MOMENTS = 12
_EPISODES_READ_FOR_PROMPTS = 200
_IGNORED_BELOW = 0.02  # of the change that another moment's whole observation makes
_COPYING_BELOW = 0.3  # of the recorded motion
_LATE_FROM = 0.6  # steps
_LATE_GAIN = 0.9  # shifting the actions must leave at most this share of a dimension's squared error
STATE, PROMPT, ORDER, EVERYTHING = "the state", "the prompt", "which camera is which", "everything"


@dataclass(frozen=True)
class Diagnosis:
    dependence: dict[str, float]  # by input: how far the actions move when it is another moment's, in deviations
    findings: list[str]


def deviations(replays: Sequence[Replay]) -> np.ndarray:
    """Of each action dimension, so that all count alike. One that never moves does not count."""
    spread = np.concatenate([item.episode.actions for item in replays]).std(0)
    return np.where(spread > 1e-6 * max(spread.max(), 1e-6), spread, np.inf)


def diagnose(trial: Trial, replays: Sequence[Replay]) -> Diagnosis:
    scale = deviations(replays)
    dependence = _dependence(trial, replays, scale)
    findings = [*_ignored(dependence), *(_copying(replays, scale) or _late(replays, scale))]
    return Diagnosis(dependence, findings)


def _dependence(trial: Trial, replays: Sequence[Replay], scale: np.ndarray) -> dict[str, float]:
    """One input at a time is swapped for that of another moment, and the noise stays the same."""
    adapter, rng = trial.adapter, seeded(trial.adapter.protocol.seed, "moments")
    moments = [(item.episode, step) for item in replays for step in range(len(item.episode))]
    chosen = [moments[place] for place in rng.permutation(len(moments))[:PROBED_MOMENTS]]
    seen = [observation_at(adapter, episode, step, step - 1) for episode, step in chosen]
    prompts = _prompts(trial) if adapter.policy.metadata.get("takes_prompt", True) else []
    changes = collections.defaultdict(list)

    def act(observation: dict[str, Any]) -> np.ndarray:
        adapter.policy.reset(adapter.protocol.seed)
        return adapter.plan(observation) / scale

    for own, other in zip(seen, [*seen[1:], seen[0]], strict=True):
        usual, other_prompts = act(own), [text for text in prompts if text != own["prompt"]]
        for name, swap in _swaps(
            own, other, other_prompts[rng.integers(len(other_prompts))] if other_prompts else None
        ):
            changes[name].append(np.abs(act(own | swap) - usual)[:, np.isfinite(scale)].mean())
    return {name: float(np.mean(values)) for name, values in changes.items()} if np.isfinite(scale).any() else {}


def _prompts(trial: Trial) -> list[str]:
    ids = trial.dataset.episode_ids
    spread = ids[:: -(-len(ids) // _EPISODES_READ_FOR_PROMPTS)]
    return sorted({text for id in (*trial.episodes, *spread) for text in trial.dataset.episode(id).instructions})


def _swaps(own: dict[str, Any], other: dict[str, Any], prompt: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    images = own["images"]
    cameras = [name for name, frames in images.items() if frames is not None]
    for camera in cameras:
        yield f"the camera {camera}", {"images": images | {camera: other["images"][camera]}}
    alike = (pair for pair in itertools.combinations(cameras, 2) if images[pair[0]].shape == images[pair[1]].shape)
    for first, second in itertools.islice(alike, 1):
        yield ORDER, {"images": images | {first: images[second], second: images[first]}}
    if np.size(own["state"]):
        yield STATE, {"state": other["state"]}
    if prompt is not None:
        yield PROMPT, {"prompt": prompt}
    yield EVERYTHING, other


def _ignored(dependence: dict[str, float]) -> list[str]:
    """A policy may well do without the state, or without telling cameras apart that it does not use."""
    least = _IGNORED_BELOW * dependence.get(EVERYTHING, 0)
    ignored = [name for name, change in dependence.items() if change <= least and name not in (STATE, EVERYTHING)]
    if any(name.startswith("the camera") for name in ignored) and ORDER in ignored:
        ignored.remove(ORDER)
    advice = {PROMPT: "Record different tasks in the same scene", ORDER: "Check that they show different views"}
    usual = "Check that it shows the task, or leave it out"
    return [f"The policy ignores {name}. {advice.get(name, usual)}." for name in ignored]


def _copying(replays: Sequence[Replay], scale: np.ndarray) -> list[str]:
    own = sum((np.abs(item.predicted - item.holding) / scale).sum() for item in replays)
    recorded = sum((item.holding_errors / scale).sum() for item in replays)
    if not own < _COPYING_BELOW * recorded:
        return []
    return [
        f"The policy copies its state, and makes only {own / recorded:.0%} of the recorded motion. Try "
        "data.relative_actions, data.skip_idle, or training without the state."
    ]


def _late(replays: Sequence[Replay], scale: np.ndarray) -> list[str]:
    """To the first order, a lag makes the error that many times the recorded change from step to step."""
    pairs = [(item.predicted / scale, item.episode.actions / scale) for item in replays if len(item.episode) > 2]
    along = sum(((ours - real)[1:-1] * (real[:-2] - real[2:]) / 2).sum() for ours, real in pairs)
    motion = sum(np.square((real[:-2] - real[2:]) / 2).sum() for _, real in pairs)
    if not motion or abs(lag := along / motion) < _LATE_FROM:
        return []

    def squared_error(shift: int) -> Any:
        return sum(
            np.square(ours - real[np.clip(np.arange(len(real)) - shift, 0, len(real) - 1)]).sum(0)
            for ours, real in pairs
        )

    shift = round(lag)
    moves = sum(np.ptp(real, axis=0) for _, real in pairs) > 0
    # A joint whose goal the policy cannot see falls behind too. Wrong timing delays most of them.
    if np.mean((squared_error(shift) <= _LATE_GAIN * squared_error(0))[moves]) <= 0.5:
        return []
    return [
        f"The policy's actions come {abs(shift)} step{'s' * (abs(shift) > 1)} {'late' if shift > 0 else 'early'}. "
        "Check that its training data pairs each action with the observation before it."
    ]
