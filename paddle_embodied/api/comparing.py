"""Runs, checkpoints and evaluations side by side."""

import collections
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.api.open_loop import datasets_of, trial_on
from paddle_embodied.api.origin import config_of, run_folder_of
from paddle_embodied.api.policies import make_runner, open_stored
from paddle_embodied.core.errors import require
from paddle_embodied.core.layouts import Origin
from paddle_embodied.core.metrics import read_metrics
from paddle_embodied.core.model import Model
from paddle_embodied.core.pages import plot_runs, write_page
from paddle_embodied.data.mixture import episode_entries
from paddle_embodied.data.records import unseen_episodes
from paddle_embodied.evaluation import paired
from paddle_embodied.evaluation.replaying import replay
from paddle_embodied.evaluation.results import RECORD, Evaluation, evaluations_in
from paddle_embodied.evaluation.rollout import Protocol

Section = dict[str, Any]
Policies = Mapping[str, tuple[Origin, Model]]  # by label
_CURVES = ("loss", "val_loss", "val_action_error")
_UNTELLING = ("training.output_dir", "training.resume")


def compare(
    sources: Sequence[str], folder: Path, dataset_path: str | None, episodes: int, device: str, dtype: str | None
) -> list[Section]:
    """Writes report.html, and returns its sections. The first of `sources` is what the others are measured against."""
    labels = _labels(sources)
    require(len(set(labels)) == len(sources) > 1, "Give two or more different runs, checkpoints or evaluations.")
    require(
        not any((folder / name).exists() for name in (RECORD, "open_loop.json")),
        f"{folder} holds an evaluation. Choose another --output-dir.",
    )
    policies, evaluations = {}, {}
    for label, source in zip(labels, sources, strict=True):
        if (Path(source).expanduser() / RECORD).exists():
            evaluations[label] = Evaluation(Path(source).expanduser())
        else:
            origin, _ = policies[label] = open_stored(source)
            found = evaluations_in(run_folder_of(origin), origin.name)
            evaluations |= {f"{label} ({item.folder.name})" if len(found) > 1 else label: item for item in found}
    require(policies or not dataset_path, "--dataset-path is for runs and checkpoints, and these are evaluations.")
    sections = [*_settings(policies), *_successes(evaluations, len(policies))]
    if policies and all(model.robots for _, model in policies.values()):
        sections += _held_out_errors(policies, dataset_path, episodes, folder, device, dtype)
    sections += _curves(policies)
    sections.append({"lines": ["Intervals are of 95%, over episodes. Another training seed adds noise of its own."]})
    write_page(folder / "report.html", "Comparison", sections)
    return sections


def _labels(sources: Sequence[str | Path]) -> list[str]:
    """Their paths, without the folders that all of them are in."""
    paths = [Path(source).expanduser().resolve() for source in sources]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _settings(policies: Policies) -> list[Section]:
    if len(policies) < 2:
        return []
    flat = {
        label: {"checkpoint": Path(origin.name).name, **dict(_flat(config_of(origin).to_dict()))}
        for label, (origin, _) in policies.items()
    }
    keys = dict.fromkeys(key for own in flat.values() for key in own if key not in _UNTELLING)
    rows = [{"setting": key} | {label: own.get(key, "") for label, own in flat.items()} for key in keys]
    table = [row for row in rows if len({row[label] for label in flat}) > 1]
    return [{"heading": "Settings that differ", "table": table, "lines": [] if table else ["None."]}]


def _successes(evaluations: Mapping[str, Evaluation], policies: int) -> list[Section]:
    """A table for each set of evaluations that have the same scenes and rules, on the episodes that all have played."""
    alike: dict[str, dict[str, dict[tuple, bool]]] = collections.defaultdict(dict)
    for label, item in evaluations.items():
        outcomes = {(row["task"], row["episode"]): row["success"] for row in item.rows}
        alike[item.describe_protocol()][label] = outcomes
    sections = []
    for protocol, group in alike.items():
        first, *others = group.values()
        shared = [episode for episode in first if all(episode in own for own in others)]
        outcomes_of = {label: [own[episode] for episode in shared] for label, own in group.items()}
        table = _against_first(outcomes_of, paired.success_cells) if shared else []
        lines = [] if shared else ["These evaluations have no episode in common."]
        sections.append({"heading": f"Success in {protocol}", "table": table, "lines": lines})
    if len(evaluations) < policies:
        hint = "To add a run's success, run `eval` with an --output-dir inside the run's folder."
        sections.append({"lines": [hint]})
    return sections


def _against_first(figures: Mapping[str, Sequence], cells: Any) -> list[dict[str, str]]:
    first = next(iter(figures.values()))
    return [{"policy": label} | cells(own, None if own is first else first) for label, own in figures.items()]


def _held_out_errors(
    policies: Policies, given_path: str | None, most: int, folder: Path, device: str, dtype: str | None
) -> Iterator[Section]:
    """On each dataset of the first run. Each policy reads it as it read its own, and is loaded alone."""
    first = next(iter(policies.values()))[0]
    config = config_of(first)
    own_paths: list[Any] = [entry.path for entry in episode_entries(config.data)] or [config.training.dataset_path]
    if not given_path and not (first.sections and (any(own_paths) or config.training.dataset_format == "dummy")):
        yield {"lines": ["The first policy does not say where its data is. For errors, give --dataset-path."]}
        return
    records = [record for origin, _ in policies.values() for record in (*origin.trained_on, *origin.own_episodes)]
    for path in dict.fromkeys([given_path] if given_path else own_paths):
        opened = {label: datasets_of(origin, path, folder) for label, (origin, _) in policies.items()}
        datasets = [found[0] for found, _ in opened.values()]
        ids: Any = [id for id in datasets[0].episode_ids if all(id in other.lengths for other in datasets)]
        for dataset in datasets:
            ids = unseen_episodes(dataset, ids, records)
        ids, name = list(itertools.islice(ids, most)), datasets[0].path.name
        if not ids:
            yield {"lines": [f"No episode of {name} is held out from all of them. For errors, give --dataset-path."]}
            continue
        protocol = Protocol("open-loop", replan_steps=_shortest_horizon(policies))
        replays = {}
        for (label, (origin, model)), ((dataset, *_), is_own) in zip(policies.items(), opened.values(), strict=True):
            policy = make_runner(origin, model, device=device, dtype=dtype)
            own = dataclasses.replace(protocol, replan_steps=None) if model.episodes.streams else protocol
            replays[label] = replay(trial_on(dataset, is_own, policy, origin, own, ids, name))
            del policy
        yield _error_table(replays, name)


def _shortest_horizon(policies: Policies) -> int:
    """A chunk's later steps are harder, so all run the same number."""
    return min(model.episodes.horizon(robot) for _, model in policies.values() for robot in model.robots.values())


def _error_table(replays: Mapping[str, Sequence[Any]], name: str) -> Section:
    first = next(iter(replays.values()))
    for own in replays.values():
        if not all(np.array_equal(a.episode.actions, b.episode.actions) for a, b in zip(first, own, strict=True)):
            return {"lines": [f"They read other actions from {name}, so their errors cannot be compared."]}
    errors = {label: [item.errors.mean() for item in own] for label, own in replays.items()}
    errors["(holding still)"] = [item.holding_errors.mean() for item in first]
    heading = f"Mean absolute error on {len(first)} held-out episodes of {name}"
    return {"heading": heading, "table": _against_first(errors, paired.error_cells)}


def _curves(policies: Policies) -> list[Section]:
    runs = [run for run in dict.fromkeys(run_folder_of(origin) for origin, _ in policies.values()) if run]
    metrics = dict(zip(_labels(runs), map(read_metrics, runs), strict=True)) if runs else {}
    charts = []
    for key in _CURVES:
        points = [[(row["step"], row[key]) for row in rows if row.get(key) is not None] for rows in metrics.values()]
        if any(points):
            charts.append(plot_runs(key, points))
    legend = ", ".join(f"{number}: {label}" for number, label in enumerate(metrics, 1))
    return [{"heading": "Curves", "lines": [legend], "plots": charts}] if charts else []
