"""Describes a dataset, and finds all its faults at once."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from paddle_embodied.core.errors import UserError, brief
from paddle_embodied.core.pages import plot, write_page
from paddle_embodied.core.sample import Sample
from paddle_embodied.data.dataset import Dataset
from paddle_embodied.data.scan import DatasetScan
from paddle_embodied.data.summaries import extremes, of_frames, rare_value_warnings
from paddle_embodied.data.windows import Part

LOOKED_AT_EPISODES, LOOKED_AT_FRAMES, SHOWN_EPISODES = 50, 6, 4
_BLACK_BELOW, _FROZEN_BELOW = 12, 0.02  # of 255: the brightest pixel, and the mean change
_SHEET_HEIGHT = 224


def _spread(items: Sequence[int], count: int) -> list[int]:
    return sorted({items[round(place)] for place in np.linspace(0, len(items) - 1, count)}) if items else []


def inspect_dataset(scan: DatasetScan) -> dict[str, Any]:
    dataset, problems, warnings = scan.dataset, scan.problem_lines(), list(scan.warnings)
    try:
        dataset.require_actions()
    except UserError as error:
        problems.insert(0, str(error))
    faults, oddities = _look_at_video(dataset, scan.episode_ids)
    if not dataset.cameras:
        optional = dataset.reader.optional_cameras()
        mend = f" data.cameras can name {brief(optional)}." if optional else ""
        if dataset.state_keys:
            oddities.append(f"There is no camera, so only a policy that acts on the state alone can use it.{mend}")
        else:
            problems.append(f"There is no camera and no state, so a policy would be blind.{mend}")
    parts, ranges = [Part(scan, scan.episode_ids)], {}
    for kind, summary in (of_frames(parts) if scan.episode_ids else {}).items():
        dimensions, flat = dataset.dimensions(kind), np.flatnonzero(summary.flat).tolist()
        places = extremes(parts, kind)
        ranges[kind] = summary.to_json() | {
            "names": dimensions.names,
            "flat": flat,
            "episode_of_min": [scan.episode_ids[lowest[0]] for lowest, _ in places],
            "episode_of_max": [scan.episode_ids[highest[0]] for _, highest in places],
        }
        warnings += rare_value_warnings(kind, summary)
        if flat:
            joints = dataset.joint_names(kind)
            names = f" They are {brief((joints[dim] for dim in flat), 40)}." if joints else ""
            mend = f"They reach the model as 0, unless data.{kind}_names leaves them out."
            warnings.append(f"{kind} dimensions {brief(flat, 40)} never change.{names} {mend}")
    return {
        "path": str(dataset.path),
        "embodiment": dataset.embodiment,
        "fps": dataset.fps,
        "measured_fps": scan.measured_fps and scan.measured_fps / dataset.config.frame_stride,
        "episodes": len(dataset.episode_ids),
        "frames": sum(dataset.lengths.values()),
        "episode_frames": [min(dataset.lengths.values()), max(dataset.lengths.values())],
        "cameras": dict(scan.robot.cameras) if scan.robot else dict.fromkeys(dataset.cameras),
        "columns": dataset.reader.columns,
        "state_keys": dataset.state_keys,
        "action_keys": dataset.action_keys,
        "instructions": scan.instructions,
        "ranges": ranges,
        "by_episode": _by_episode(scan, faults),
        "warnings": warnings + oddities,
        "problems": problems + [f"{message} (episodes {brief(ids)})" for message, ids in faults.items()],
        "broken_episodes": sorted(set(dataset.episode_ids) - set(scan.episode_ids) | set().union(*faults.values())),
        "excluded_episodes": sorted(dataset.config.exclude_episodes),
    }


def _by_episode(scan: DatasetScan, video_faults: Mapping[str, list[int]]) -> list[dict[str, Any]]:
    """`idle` is the share of steps at which the action stays, and `largest_jump` a share of its dimension's range."""
    faults = {id: message for message, ids in {**video_faults, **scan.problems}.items() for id in ids}
    actions = {id: scan.rows("actions", id) for id in scan.episode_ids}
    ends = [row for rows in actions.values() if rows is not None for row in (rows.min(0), rows.max(0))]
    span = np.maximum(np.ptp(np.array(ends, np.float64), axis=0), 1e-12) if ends else 1
    table = []
    for id, length in scan.dataset.lengths.items():
        row: dict[str, Any] = {"episode": id, "frames": length, "idle": None, "largest_jump": None, "instruction": ""}
        if id in actions:
            row["instruction"] = scan.instructions[np.asarray(scan.rows("tasks", id))[0, 0]]
        if (rows := actions.get(id)) is not None and length > 1:
            jumps = (np.abs(np.diff(rows.astype(np.float64), axis=0)) / span).max(1)
            idle = np.mean(jumps <= scan.dataset.config.idle_tolerance)
            row |= {"idle": round(float(idle), 2), "largest_jump": round(float(jumps.max()), 2)}
        table.append(row | {"fault": faults.get(id, "")})
    return table


def _look_at_video(dataset: Dataset, episodes: Sequence[int]) -> tuple[dict[str, list[int]], list[str]]:
    """Decodes a few frames of evenly spaced episodes. Returns each fault with its episodes, and warnings."""
    faults: dict[str, list[int]] = {}
    odd: dict[tuple[str, str], list[int]] = {}
    looked_at = _spread(episodes, LOOKED_AT_EPISODES)
    for id in looked_at:
        seen: dict[bytes, str] = {}
        for camera in dataset.cameras:
            try:
                frames = dataset.episode(id).frames(camera, _spread(range(dataset.lengths[id]), LOOKED_AT_FRAMES))
            except UserError as error:
                faults.setdefault(str(error), []).append(id)
                continue
            twin = seen.setdefault(frames.tobytes(), camera)
            if frames.max() < _BLACK_BELOW:
                odd.setdefault((camera, "black"), []).append(id)
            elif len(frames) > 1 and np.abs(np.diff(frames.astype(np.int16), axis=0)).mean() < _FROZEN_BELOW:
                odd.setdefault((camera, "frozen"), []).append(id)
            elif twin != camera:
                odd.setdefault((camera, f"the same as {twin}"), []).append(id)
    warnings = []
    for (camera, how), ids in odd.items():
        others, mends = [name for name in dataset.cameras if name != camera], []
        if others:
            mends.append(f"data.cameras=[{','.join(others)}] leaves the camera out")
        if ids != looked_at:
            excluded = ",".join(map(str, sorted({*dataset.config.exclude_episodes, *ids})))
            mends.append(f"data.exclude_episodes=[{excluded}] leaves those episodes out")
        mend = ", and ".join(mends) or "It is the only camera, so data.cameras has no other to choose"
        warnings.append(f"{camera} is {how} in episodes {brief(ids)}. {mend}.")
    return faults, warnings


def write_preview(
    folder: Path, whole: dict[str, Any], datasets: Sequence[tuple[DatasetScan, dict[str, Any], Any]]
) -> None:
    """report.html, with contact sheets and action plots. Each dataset comes with its report and its `as_seen`."""
    folder.mkdir(parents=True, exist_ok=True)
    sections = _findings(whole)
    if len(datasets) > 1:
        sections += [found for scan, report, _ in datasets for found in _findings(report, f" of {scan.dataset.name}")]
    sections = sections or [{"lines": ["There are no problems and no warnings."]}]
    for number, (scan, report, as_seen) in enumerate(datasets):
        sections += _episodes(scan, folder, f"dataset-{number}-" * (len(datasets) > 1), as_seen)
        sections.append({"heading": f"Every episode of {scan.dataset.name}", "table": report["by_episode"]})
    write_page(folder / "report.html", brief((scan.dataset.name for scan, _, _ in datasets), 4), sections)


def _findings(report: dict[str, Any], whose: str = "") -> list[dict[str, Any]]:
    return [{"heading": key.title() + whose, "lines": report[key]} for key in ("problems", "warnings") if report[key]]


def _episodes(
    scan: DatasetScan, folder: Path, prefix: str, as_seen: Callable[[Sample], Sample] | None
) -> list[dict[str, Any]]:
    """`as_seen` applies a model's transforms to each step."""
    sections = []
    for id in _spread(scan.episode_ids, SHOWN_EPISODES):
        episode, media = scan.dataset.episode(id), []
        steps = _spread(range(len(episode)), LOOKED_AT_FRAMES)
        for number, camera in enumerate(scan.dataset.cameras):
            frames = episode.frames(camera, steps)
            shown = as_seen(Sample({camera: frames})).images[camera] if as_seen else frames
            file = f"{prefix}episode-{id}-camera-{number}.png"
            _write_sheet(folder / file, shown)
            media.append((file, f"{camera}, frames {brief(steps)}"))
        actions = episode.actions
        if as_seen and actions is not None:
            states = [None] * len(actions) if episode.states is None else episode.states[:, None]
            rows = (
                as_seen(Sample(state=state, actions=row[None])).actions
                for state, row in zip(states, actions, strict=True)
            )
            actions = np.concatenate([np.asarray(row) for row in rows])[:, : max(1, actions.shape[1])]
        charts = []
        if actions is not None:
            # A model's transforms may reorder or replace the dimensions, so their names no longer hold.
            joints = () if as_seen else scan.dataset.joint_names("action")
            names = joints or range(actions.shape[1])
            charts = [plot(f"action {name}", curve) for name, curve in zip(names, actions.T, strict=True)]
        sections.append({"heading": f"Episode {id}: {episode.instruction}", "media": media, "plots": charts})
    return sections


def _write_sheet(path: Path, frames: np.ndarray) -> None:
    sheet = np.concatenate(list(np.rint(frames).astype(np.uint8)), axis=1)
    if len(sheet) > _SHEET_HEIGHT:
        sheet = cv2.resize(
            sheet, (sheet.shape[1] * _SHEET_HEIGHT // len(sheet), _SHEET_HEIGHT), interpolation=cv2.INTER_AREA
        )
    path.write_bytes(cv2.imencode(".png", sheet[..., ::-1])[1].tobytes())
