"""Reports how a policy's actions compare with recorded ones, for a robot that has no simulator."""

import itertools
import json
import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from paddle_embodied.core.files import read_json, write_json
from paddle_embodied.core.pages import plot, write_csv, write_page
from paddle_embodied.evaluation.diagnosis import PROBED_MOMENTS, Diagnosis, deviations, diagnose
from paddle_embodied.evaluation.replaying import Replay, Trial, replay

MAX_PLOTTED_EPISODES, WORST_MOMENTS = 8, 4  # of each dataset
_SHOWN_SIZE = (320, 240)
_RECORD, _FRAMES = "open_loop.json", "worst_moments"
_FILES = (_RECORD, "results.jsonl", "summary.csv", "report.html", _FRAMES)
Section = dict[str, Any]


def _row(trial: Trial, item: Replay) -> dict[str, Any]:
    episode = item.episode
    errors = {
        "mean_absolute_error": item.errors.mean(),
        "mean_squared_error": np.square(item.errors).mean(),
        "error_of_a_constant": np.abs(episode.actions - np.median(episode.actions, axis=0)).mean(),
        "error_of_holding_still": item.holding_errors.mean(),
    }
    row = {"dataset": trial.name, "episode": episode.id, "task": episode.instruction, "steps": len(episode)}
    return row | {key: float(f"{value:.5g}") for key, value in errors.items()}


def _headline(trial: Trial, rows: Sequence[dict[str, Any]]) -> str:
    keys = ("mean_absolute_error", "error_of_a_constant", "error_of_holding_still")
    error, constant, holding = (np.mean([row[key] for row in rows]) for key in keys)
    where = f"{len(rows)} {trial.kind} of {trial.name}"
    figures = f"the best constant action gives {constant:.4g}, and holding still {holding:.4g}"
    verdict = ""
    if 0 < holding <= error:
        verdict = f". The policy's error is {error / holding:.1f} times that of holding still"
    return f"Mean absolute error: {error:.4g} on {where}; {figures}{verdict}"


def _joints(trial: Trial, replays: Sequence[Replay]) -> Sequence[str]:
    return trial.dataset.joint_names("action") or [f"action {dim}" for dim in range(replays[0].predicted.shape[1])]


def _dependence(trial: Trial, diagnosis: Diagnosis) -> Section:
    how = (
        f"At {PROBED_MOMENTS} moments, one input at a time is swapped for another moment's. The change in the actions "
        "is a share of their deviation. The prompt is tried only if the data has several."
    )
    table = [{"input": name, "change": f"{change:.1%}"} for name, change in diagnosis.dependence.items()]
    return {"heading": f"{trial.name}: what the policy depends on", "lines": [how], "table": table}


def _by_step(trial: Trial, replays: Sequence[Replay]) -> Section:
    def mean_curve(errors: str) -> np.ndarray:
        chunks = [getattr(item, errors)[chunk].mean(1) for item in replays for chunk in item.chunks]
        return np.nanmean(list(itertools.zip_longest(*chunks, fillvalue=np.nan)), axis=1)

    curves = mean_curve("errors"), mean_curve("holding_errors")
    chart = plot("Mean absolute error", *curves, labels=("policy", "holding still"))
    return {"heading": f"{trial.name}: the error by step in the chunk", "plots": [chart]}


def _worst_moments(trial: Trial, replays: Sequence[Replay], folder: Path, number: int) -> Section:
    scale, joints, lines, media = deviations(replays), _joints(trial, replays), [], []
    chunks = [(item, chunk) for item in replays for chunk in item.chunks]
    chunks.sort(key=lambda pair: -(pair[0].errors[pair[1]] / scale).mean())
    for rank, (item, chunk) in enumerate(chunks[:WORST_MOMENTS]):
        errors, where = item.errors[chunk].mean(0), f"Episode {item.episode.id}, step {chunk.start}"
        worst = int(np.argmax(errors / scale))
        lines.append(f"{where}: {joints[worst]} is off by {errors[worst]:.3g} over the chunk.")
        for place, (camera, frames) in enumerate(item.episode.views([chunk.start]).items()):
            file, image = f"{_FRAMES}/{number}-{rank}-{place}.jpg", Image.fromarray(frames[0])
            (folder / _FRAMES).mkdir(exist_ok=True)
            image.thumbnail(_SHOWN_SIZE)
            image.save(folder / file, quality=90)
            media.append((file, f"{where}: {camera}"))
    return {"heading": f"{trial.name}: the worst moments", "lines": lines, "media": media}


def _episode_plots(trial: Trial, item: Replay) -> Section:
    episode, charts = item.episode, []
    for dim, name in enumerate(_joints(trial, [item])):
        caption = (
            f"{name}: error {item.errors[:, dim].mean():.3g}, holding still {item.holding_errors[:, dim].mean():.3g}"
        )
        curves = episode.actions[:, dim], item.predicted[:, dim]
        charts.append(plot(caption, *curves, labels=("recorded", "predicted"), marks=item.chunk_starts))
    return {"heading": f"{trial.name}, episode {episode.id}: {episode.instruction}", "plots": charts}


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
    shutil.rmtree(folder / _FRAMES, ignore_errors=True)


def evaluate_open_loop(trials: Sequence[Trial], folder: Path) -> list[str]:
    """Writes results.jsonl, summary.csv and report.html. Each dataset has its own headline, as units may differ."""
    policy, replayed = trials[0].adapter.policy, list(map(replay, trials))
    diagnoses = list(map(diagnose, trials, replayed))
    _set_aside_report(folder, policy.metadata["weights"])
    record = {"checkpoint": policy.checkpoint, "weights": policy.metadata["weights"]}
    by_dataset = {trial.name: vars(diagnosis) for trial, diagnosis in zip(trials, diagnoses, strict=True)}
    write_json(folder / _RECORD, record | {"datasets": by_dataset})
    rows, sections, headlines = [], [], []
    for number, (trial, replays, diagnosis) in enumerate(zip(trials, replayed, diagnoses, strict=True)):
        own = [_row(trial, item) for item in replays]
        rows += own
        headlines += [_headline(trial, own), *diagnosis.findings]
        sections += [
            _dependence(trial, diagnosis),
            _by_step(trial, replays),
            _worst_moments(trial, replays, folder, number),
        ]
        sections += [_episode_plots(trial, item) for item in replays[:MAX_PLOTTED_EPISODES]]
    write_csv(folder / "summary.csv", rows)
    (folder / "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    notes = [f"The checkpoint is {policy.checkpoint}.", "Grey lines in the plots mark where a chunk starts."]
    write_page(
        folder / "report.html", "Open-loop evaluation", [{"lines": [*headlines, *notes], "table": rows}, *sections]
    )
    return headlines
