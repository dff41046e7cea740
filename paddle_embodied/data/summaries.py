"""Statistics of the training frames. What a dataset stores about itself is too often wrong to use."""

import collections
import dataclasses
import logging
from collections.abc import Iterator, Sequence

import numpy as np
from filelock import FileLock

from paddle_embodied.core.errors import brief
from paddle_embodied.core.files import cache_root, digest, read_cached, write_cached
from paddle_embodied.core.sample import Draw, Robot
from paddle_embodied.data.windows import Part, Windows
from paddle_embodied.robots.statistics import (
    EQUAL_QUANTILES,
    NAMES,
    Summaries,
    Summary,
    summaries_from_json,
    summaries_to_json,
)

FORMAT_VERSION = 3
MAX_FRAMES = 2_000_000  # beyond these, an evenly spaced selection is summarised, with the extremes of all
MAX_WINDOWS = 20_000


def widen(summaries: Summaries, name: str) -> Summaries:
    """The statistics that a robot is scaled by, from those of its data."""
    for kind in sorted({"state", "action"} & set(summaries)):
        for warning in rare_value_warnings(kind, summaries[kind]):
            logging.getLogger(__name__).warning(f"{name}: {warning}")
    return {kind: widened(summary, kind) for kind, summary in summaries.items()}


def rare_value_warnings(kind: str, summary: Summary) -> list[str]:
    rare = [
        f"{dim} (usually {summary.q01[dim]:.4g} to {summary.q99[dim]:.4g}, at times {summary.min[dim]:.4g} to "
        f"{summary.max[dim]:.4g})"
        for dim in rare_dimensions(summary, kind)
    ]
    if not rare:
        return []
    return [
        f"{kind} dimensions {brief(rare, 4)} have rare large values, so their scaling is widened to hold those. "
        "If they are glitches, `inspect --json` gives their episodes, and data.exclude_episodes leaves them out."
    ]


def summarise(windows: Windows, robot: Robot, cached: bool = True) -> dict[str, Summary]:
    """Of one robot's episodes, after its action transforms."""
    family = windows.family
    steps = family.action_transforms(robot)
    if not cached:
        return _of_windows(windows, robot) if steps else of_frames(windows.parts)
    chosen = [(part.scan.key, list(part.episodes)) for part in windows.parts]
    key = digest(
        FORMAT_VERSION, chosen, (steps, getattr(family, "config", family), family.horizon(robot)) if steps else None
    )
    path = cache_root() / "statistics" / f"{key}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        stored = read_cached(path)
        if stored is None:
            stored = summaries_to_json(summarise(windows, robot, cached=False))
            write_cached(path, stored)
    return summaries_from_json(stored)


def _episode_rows(parts: Sequence[Part], kind: str) -> Iterator[np.ndarray]:
    for part in parts:
        for episode in part.episodes:
            if (rows := part.scan.rows(f"{kind}s", episode)) is not None:
                yield rows


def of_frames(parts: Sequence[Part]) -> dict[str, Summary]:
    frames = sum(part.scan.dataset.lengths[episode] for part in parts for episode in part.episodes)
    stride, summaries = -(-frames // MAX_FRAMES), {}
    for kind in ("state", "action"):
        selected, lows, highs = [], [], []
        for rows in _episode_rows(parts, kind):
            selected.append(rows[::stride].copy())
            lows.append(rows.min(axis=0))
            highs.append(rows.max(axis=0))
        if selected:
            low, high = np.min(lows, axis=0).astype(np.float64), np.max(highs, axis=0).astype(np.float64)
            summaries[kind] = dataclasses.replace(Summary.of(np.concatenate(selected)), min=low, max=high)
    return summaries


def extremes(parts: Sequence[Part], kind: str) -> list[list[tuple[int, int]]]:
    """For each dimension, where it is lowest and where highest: the episode's position in the parts, and the step."""
    values, steps = [], []
    for rows in _episode_rows(parts, kind):
        signed = np.stack([rows, -rows], axis=2)
        values.append(signed.min(axis=0))
        steps.append(signed.argmin(axis=0))
    episodes = np.argmin(values, axis=0).tolist() if values else []
    return [
        [(episode, int(steps[episode][dim, side])) for side, episode in enumerate(pair)]
        for dim, pair in enumerate(episodes)
    ]


def _summarised_samples(windows: Windows) -> list[int]:
    """An even selection could miss a rare move altogether, so the samples at the extremes join it."""
    stride = -(-len(windows) // MAX_WINDOWS)
    chosen = set(range(0, len(windows), stride))
    if stride > 1:
        places = [place for kind in ("state", "action") for pair in extremes(windows.parts, kind) for place in pair]
        chosen.update(index for place in places if (index := windows.index_near(*place)) is not None)
    return sorted(chosen)


def _of_windows(windows: Windows, robot: Robot) -> dict[str, Summary]:
    """After the family's action transforms, which depend on where a window starts."""
    states: list[np.ndarray] = []
    by_step: dict[int, list[np.ndarray]] = collections.defaultdict(list)
    steps = windows.family.action_transforms(robot)
    for index in _summarised_samples(windows):
        sample = windows.load(index, Draw(0, 0, index), with_images=False)
        for step in steps:
            sample = step.apply(sample, None)
        assert sample.actions is not None
        assert sample.action_valid is not None
        states += [] if sample.state is None else list(sample.state)
        for offset, action in enumerate(sample.actions):
            by_step[offset] += [action] if sample.action_valid[offset] else []
    pooled = Summary.of(np.array([action for actions in by_step.values() for action in actions]))
    each = [Summary.of(np.array(actions)) if actions else pooled for actions in by_step.values()]
    stacked = Summary.from_json({name: [getattr(summary, name) for summary in each] for name in NAMES})
    return {"action": pooled, "action_by_step": stacked} | ({"state": Summary.of(np.array(states))} if states else {})


_MOST = 10  # an action is widened if a scaled value would pass this
_TAIL_BECOMES = 8  # the largest scaled value afterwards, where the bulk of the values is a signal too
_RESTING = 50  # past this many quantile spreads, the bulk is only noise, and the largest value becomes 1


def _reach(summary: Summary, centre: np.ndarray) -> np.ndarray:
    return np.maximum(summary.max - centre, centre - summary.min)


def widened(summary: Summary, kind: str) -> Summary:
    """A state is no target of the loss, so a long tail does it no harm, and only a resting one is widened."""
    centre, spread = (summary.q01 + summary.q99) / 2, (summary.q99 - summary.q01) / 2
    reach, reach_from_mean = _reach(summary, centre), _reach(summary, summary.mean)
    is_resting = reach > _RESTING * spread
    may_change = ~summary.flat & (is_resting | (kind != "state"))
    smallest_used = EQUAL_QUANTILES * (summary.max - summary.min) / 2
    has_narrow_quantiles = may_change & (smallest_used <= spread) & (_MOST * spread < reach)
    has_narrow_std = may_change & (smallest_used <= summary.std) & (_MOST * summary.std < reach_from_mean)
    wider = np.where(is_resting, reach, reach / _TAIL_BECOMES)
    return dataclasses.replace(
        summary,
        q01=np.where(has_narrow_quantiles, centre - wider, summary.q01),
        q99=np.where(has_narrow_quantiles, centre + wider, summary.q99),
        std=np.where(has_narrow_std, reach_from_mean / _TAIL_BECOMES, summary.std),
    )


def rare_dimensions(summary: Summary, kind: str) -> list[int]:
    """Those that `widened` changes."""
    wider = widened(summary, kind)
    return np.flatnonzero((wider.q99 != summary.q99) | (wider.std != summary.std)).tolist()
