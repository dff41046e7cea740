"""Compares a policy's actions with recorded ones, for a robot that has no simulator."""

import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from paddle_embodied.core.files import read_json, write_json
from paddle_embodied.core.pages import plot, write_csv, write_page
from paddle_embodied.evaluation.benchmark import Observation
from paddle_embodied.evaluation.rollout import PolicyAdapter

MAX_PLOTTED_EPISODES = 8  # of each dataset


_RECORD = "open_loop.json"
_FILES = (_RECORD, "results.jsonl", "summary.csv", "report.html")


class Comparison(NamedTuple):
    adapter: PolicyAdapter
    dataset: Any
    episodes: Sequence[int]
    name: str  # of the dataset
    kind: str  # of the episodes, such as "held-out episodes"


class Prediction(NamedTuple):
    actions: np.ndarray  # one for each step of the episode
    chunk_starts: list[int]


def predict_episode(adapter: PolicyAdapter, episode: Any) -> Prediction:
    """Where each chunk starts, the policy sees what was recorded up to there."""
    adapter.policy.reset(adapter.protocol.seed)
    chunks, starts, previous, step = [], [], -1, 0
    replan_steps = None if adapter.streams else adapter.protocol.replan_steps
    states = np.zeros((len(episode), 0)) if episode.states is None else episode.states
    while step < len(episode):
        seen = adapter.lookback.gather(step, episode.views, lambda steps: states[steps], previous)
        recorded = Observation(seen["images"], seen["state"], episode.instructions[step])
        adapter.check(recorded, episode.actions.shape[1])
        chunks.append(adapter.plan(seen | adapter.translate(recorded, ""))[:replan_steps])
        starts.append(step)
        previous, step = step, step + len(chunks[-1])
    return Prediction(np.concatenate(chunks)[: len(episode)], starts)


def _poses(episode: Any, dataset: Any) -> np.ndarray:
    """At each step, the action that commands the present pose: from the state if it has the action's joints, and else
    the action before."""
    actions, states = episode.actions, episode.states
    state_names, action_names = dataset.joint_names("state"), dataset.joint_names("action")
    if action_names and set(action_names) <= set(state_names):
        return states[:, [state_names.index(name) for name in action_names]]
    if states is not None and states.shape == actions.shape:
        return states
    return np.concatenate([actions[:1], actions[:-1]])


def holding_errors(episode: Any, dataset: Any, chunk_starts: Sequence[int]) -> np.ndarray:
    """Of a policy that stands still in each chunk. That is the pose if actions are targets, and zero if they are moves.
    Nothing says which they are, so the one that fits the recording better counts."""
    starts = np.repeat(chunk_starts, np.diff([*chunk_starts, len(episode)]))
    return min(np.abs(episode.actions - _poses(episode, dataset)[starts]), np.abs(episode.actions), key=np.mean)


def _score(comparison: Comparison) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """A row for each episode, and the report's sections."""
    rows: list[dict[str, Any]] = []
    sections: list[dict[str, Any]] = []
    for id in tqdm(comparison.episodes, unit="episode", disable=None):
        episode = comparison.dataset.episode(id)
        predicted, starts = predict_episode(comparison.adapter, episode)
        recorded, holding = episode.actions, holding_errors(episode, comparison.dataset, starts)
        errors = {
            "mean_absolute_error": np.abs(predicted - recorded).mean(),
            "mean_squared_error": np.square(predicted - recorded).mean(),
            "error_of_a_constant": np.abs(recorded - np.median(recorded, axis=0)).mean(),
            "error_of_holding_still": holding.mean(),
        }
        rows.append(
            {"dataset": comparison.name, "episode": id, "task": episode.instruction, "steps": len(episode)}
            | {k: float(f"{v:.5g}") for k, v in errors.items()}
        )
        if len(sections) < MAX_PLOTTED_EPISODES:
            names = comparison.dataset.joint_names("action") or [f"action {dim}" for dim in range(recorded.shape[1])]
            charts = []
            for name, real, ours, held in zip(names, recorded.T, predicted.T, holding.T, strict=True):
                caption = f"{name}: error {np.abs(ours - real).mean():.3g}, holding still {held.mean():.3g}"
                charts.append(plot(caption, real, ours, labels=("recorded", "predicted"), marks=starts))
            sections.append({"heading": f"{comparison.name}, episode {id}: {episode.instruction}", "plots": charts})
    return rows, sections


def _headline(comparison: Comparison, rows: Sequence[dict[str, Any]]) -> str:
    keys = ("mean_absolute_error", "error_of_a_constant", "error_of_holding_still")
    error, constant, holding = (np.mean([row[key] for row in rows]) for key in keys)
    where = f"{len(rows)} {comparison.kind} of {comparison.name}"
    figures = f"the best constant action gives {constant:.4g}, and holding still {holding:.4g}"
    verdict = ""
    if 0 < holding <= error:
        verdict = f". The policy's error is {error / holding:.1f} times that of holding still"
    return f"Mean absolute error: {error:.4g} on {where}; {figures}{verdict}"


def _set_aside_report(folder: Path, weights: str) -> None:
    """Another policy's report moves into a folder that is named after its checkpoint."""
    earlier = read_json(folder / _RECORD) if (folder / _RECORD).exists() else {}
    files = [folder / name for name in _FILES if (folder / name).exists()]
    if files and earlier.get("weights") != weights:
        name = Path(earlier.get("checkpoint", "report")).name
        kept = Path(tempfile.mkdtemp(prefix=f"earlier_{name}_", dir=folder))
        kept.chmod(folder.stat().st_mode)
        for file in files:
            file.rename(kept / file.name)
        logging.getLogger(__name__).info(f"{folder} held the report of another policy, which is now in {kept.name}.")


def evaluate_open_loop(comparisons: Sequence[Comparison], folder: Path) -> list[str]:
    """Writes results.jsonl, summary.csv and report.html. Each dataset has its own headline, as units may differ."""
    policy = comparisons[0].adapter.policy
    record = {"checkpoint": policy.checkpoint, "weights": policy.metadata["weights"]}
    rows, sections, headlines = [], [], []
    for comparison in comparisons:
        scored, plotted = _score(comparison)
        rows += scored
        sections += plotted
        headlines.append(_headline(comparison, scored))
    _set_aside_report(folder, record["weights"])
    write_json(folder / _RECORD, record)
    write_csv(folder / "summary.csv", rows)
    (folder / "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    overview = {
        "lines": [
            *headlines,
            f"The checkpoint is {policy.checkpoint}.",
            "Grey lines in the plots mark where a chunk starts.",
        ],
        "table": rows,
    }
    write_page(folder / "report.html", "Open-loop evaluation", [overview, *sections])
    return headlines
