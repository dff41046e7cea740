"""Compares the data with the statistics that a checkpoint keeps for its robot."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from paddle_embodied.core.errors import brief
from paddle_embodied.robots.scaling import Scale
from paddle_embodied.robots.statistics import Summaries, Summary

KINDS = ("state", "action")
_FAR = 5  # times the kept range, past one of its ends
_LARGEST_TARGET = 5  # root mean square of a scaled action, where 1 is usual
_SHRUNKEN = 20  # degrees are 57 times radians

Columns = Mapping[str, np.ndarray]  # a mask for the "state" and one for the "action"


def _pairs(data: Summaries, kept: Summaries) -> Iterator[tuple[str, Summary, Summary]]:
    for kind in KINDS:
        if kind in data and kind in kept:
            own = kept[kind]
            # NVIDIA's `action` is of absolute values, and only its figures by step are of offsets.
            if kind == "action" and (by_step := kept.get("action_by_step")):
                figures = by_step.by_name
                lows = {name: figures[name].min(0) for name in ("min", "q01")}
                highs = {name: figures[name].max(0) for name in ("max", "q99", "std")}
                own = Summary(by_step.mean.mean(0), **lows, **highs)
            yield kind, data[kind], own


def _rounding(values: np.ndarray) -> np.ndarray:
    return 1e-6 * (1 + np.abs(values))


def scaled_size(summary: Summary, scale: Scale) -> np.ndarray:
    """The root mean square of each column once it is scaled. A loss grows with its square."""
    return np.hypot(summary.mean - scale.centre, summary.std) / np.where(scale.spread == 0, np.inf, scale.spread)


def blown_up(actions: Summary, scale: Scale) -> np.ndarray:
    """The columns that are scaled, and come out far too large."""
    return ((scale.centre != 0) | (scale.spread != 1)) & (scaled_size(actions, scale) > _LARGEST_TARGET)


def unfit_columns(data: Summaries, kept: Summaries, targets: Scale | None = None) -> dict[str, np.ndarray]:
    """Those that the kept scales would blow up or freeze. `targets` scales actions that are not clipped."""
    found = {}
    for kind, now, before in _pairs(data, kept):
        low, high = before.bounds
        width, slack = np.fmax(high - low, 2 * before.std), _rounding(high)
        lowest, highest = _bounds_like(now, before)
        has_woken = (width <= slack) & ((lowest < low - slack) | (highest > high + slack))
        reach = _FAR * width + slack
        found[kind] = has_woken | (now.q01 < low - reach) | (now.q99 > high + reach)
        if kind == "action" and targets:
            found[kind] |= blown_up(now, targets)
    return {kind: columns for kind, columns in found.items() if columns.any()}


def outside_columns(data: Summaries, kept: Summaries) -> dict[str, np.ndarray]:
    """Those that pass the kept range by more than a hundredth of it."""
    found = {}
    for kind, now, before in _pairs(data, kept):
        (low, high), (lowest, highest) = before.bounds, _bounds_like(now, before)
        slack = 0.01 * (high - low) + _rounding(high)
        found[kind] = (lowest < low - slack) | (highest > high + slack)
    return {kind: columns for kind, columns in found.items() if columns.any()}


def shrunken_columns(data: Summaries, kept: Summaries) -> dict[str, np.ndarray]:
    """All that move, if most fill a tiny part of their kept range, as radians do among degrees."""
    found = {}
    for kind, now, before in _pairs(data, kept):
        moves = ~now.flat & (before.std > 0)
        if moves.any() and np.median(now.std[moves] / before.std[moves]) < 1 / _SHRUNKEN:
            found[kind] = moves
    return found


def _bounds_like(now: Summary, before: Summary) -> tuple[np.ndarray, np.ndarray]:
    """Where the checkpoint has only quantiles, the data's own are compared with them."""
    return (now.q01, now.q99) if before.bounds[0] is before.q01 else now.bounds


def described(columns: Columns, data: Summaries, kept: Summaries) -> str:
    parts = []
    for kind, now, before in _pairs(data, kept):
        (low, high), (lowest, highest) = before.bounds, _bounds_like(now, before)
        spans = [
            f"{dim} ({lowest[dim]:.4g} to {highest[dim]:.4g}, against {low[dim]:.4g} to {high[dim]:.4g})"
            for dim in np.flatnonzero(columns.get(kind, ()))
        ]
        parts += [f"{kind} dimensions {brief(spans, 4)}"] if spans else []
    return " and ".join(parts)


def with_columns(kept: Summaries, columns: Columns, fresh: Summaries) -> Summaries:
    """The kept summaries, with these columns and their scales from the fresh ones."""

    def mixed(old: Summary, new: Summary, mask: np.ndarray) -> Summary:
        if mask.all():
            return new
        steps = slice(len(new.mean))  # the kept figures by step may have a longer horizon
        lists = {name: np.where(mask, getattr(new, name), values[steps]) for name, values in old.by_name.items()}
        scales = {
            mode: Scale(own.centre[steps], own.spread[steps]).replacing(mask, new.scale(mode))  # type: ignore[arg-type]
            for mode, own in old.with_scales().scales.items()
        }
        return dataclasses.replace(old, **lists, scales=scales)

    masks = {part: columns.get(part.removesuffix("_by_step")) for part in kept.keys() & fresh.keys()}
    return {**kept, **{part: mixed(kept[part], fresh[part], mask) for part, mask in masks.items() if mask is not None}}
