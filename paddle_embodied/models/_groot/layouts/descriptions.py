"""Describes one of our robots as NVIDIA's files do. This is the reverse of `tagged_robots`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from paddle_embodied.core.layouts import cannot_express
from paddle_embodied.models._groot.embodiments import Groups
from paddle_embodied.models._groot.family import Groot
from paddle_embodied.robots.matching import camera_key
from paddle_embodied.robots.scaling import READS, Scale, Scaling
from paddle_embodied.robots.statistics import Summaries, Summary

LANGUAGE_KEY = "annotation.human.task_description"
# We scale a column that never moved to 0, and predict its one value. With a deviation of 0, NVIDIA would pass it
# through unchanged. These deviations give our result.
_FLAT_STATE_DEVIATION, _FLAT_ACTION_DEVIATION = 1e12, 1e-12


class Described(NamedTuple):
    modalities: dict[str, Any]
    statistics: dict[str, Any]


def describe(family: Groot, name: str, summaries: Summaries, layout: str) -> Described:
    robot, settings, mode = family.robots[name], family.settings(name), family.config.scaling
    if not settings.width(robot, "state"):
        raise cannot_express(layout, f"'{name}', which has no state, or no model.embodiment.state_groups")
    references = [settings.relative_to.get(group, group) for group in settings.relative_groups]
    special = {
        "state": [*references, *settings.mean_std_state, *settings.sin_cos_state],
        "action": [*settings.relative_groups, *settings.mean_std_action],
    }
    states, actions = (_groups(settings.groups(robot, kind), special[kind]) for kind in special)
    for group in (*(set(special["state"]) - set(states)), *(set(special["action"]) - set(actions))):
        raise cannot_express(layout, f"the group '{group}' of '{name}', unless it is a whole group in use")

    def by_group(part: str, mode: Scaling, groups: Mapping[str, list[int]]) -> dict[str, dict[str, list]]:
        flat_deviation = _FLAT_STATE_DEVIATION if part == "state" else _FLAT_ACTION_DEVIATION
        lists = _exact(summaries[part], *settings.scale(robot, summaries, part, mode), mode, flat_deviation)
        steps = slice(family.horizon(robot) if part == "action_by_step" else None)
        return {
            group: {key: values[steps][..., places].tolist() for key, values in lists.items()}
            for group, places in groups.items()
        }

    statistics = {"state": by_group("state", mode, states), "action": by_group("action", mode, actions)}
    if settings.relative_groups:
        relative = {group: actions[group] for group in settings.relative_groups}
        statistics["relative_action"] = by_group("action_by_step", "min_max", relative)
    forms = [
        {
            "rep": "RELATIVE" if group in settings.relative_groups else "ABSOLUTE",
            "type": "EEF" if group in settings.relative_poses else "NON_EEF",
            "format": "XYZ_ROT6D" if group in settings.relative_poses else "DEFAULT",
            "state_key": settings.relative_to.get(group),
        }
        for group in actions
    ]
    modalities = {
        "video": _modality([camera_key(camera) for camera in robot.active_cameras], settings.frames),
        "state": _modality(list(states), mean_std=settings.mean_std_state, sin_cos=settings.sin_cos_state),
        "action": _modality(list(actions), range(family.horizon(robot)), settings.mean_std_action)
        | {"action_configs": forms},
        "language": _modality([LANGUAGE_KEY]),
    }
    return Described(modalities, statistics)


def _modality(
    keys: list[str], offsets: Iterable[int] = (0,), mean_std: tuple[str, ...] = (), sin_cos: tuple[str, ...] = ()
) -> dict[str, Any]:
    return {
        "delta_indices": list(offsets),
        "modality_keys": keys,
        "sin_cos_embedding_keys": list(sin_cos) or None,
        "mean_std_embedding_keys": list(mean_std) or None,
        "action_configs": None,
    }


def _groups(groups: Groups, needed: list[str]) -> dict[str, list[int]]:
    """Named groups that cover what the model sees, in order, each with its places there.

    If the model sees every column, named groups may overlap or leave gaps. The `needed` ones then come first, and a gap
    is named after its columns.
    """
    if groups.chosen is not None:
        return {name: list(groups.places([name])) for name in groups.chosen}
    found: dict[str, list[int]] = {}
    free = np.ones(len(groups.columns), bool)
    for name in (*needed, *groups.named):
        start, end = groups.named[name]
        if free[start:end].all():
            found[name], free[start:end] = list(range(start, end)), False
    left = np.flatnonzero(free)
    for gap in np.split(left, np.flatnonzero(np.diff(left) > 1) + 1):
        if len(gap):
            found[f"columns_{gap[0]}_to_{gap[-1]}"] = gap.tolist()
    return dict(sorted(found.items(), key=lambda item: item[1]))


def _exact(summary: Summary, scale: Scale, has_range: np.ndarray, mode: str, flat_deviation: float) -> dict[str, Any]:
    """The statistics, with those that scale each column replaced by the ones that give our result."""
    (start, end), (low, high) = scale.ends, READS[mode]
    # NVIDIA's processor reads all six, even those that it does not use.
    stand_ins = {"mean": scale.centre, "std": scale.spread, "min": start, "max": end, "q01": start, "q99": end}
    lists = {name: np.where(np.isnan(values), stand_ins[name], values) for name, values in summary.by_name.items()}
    return lists | {
        low: np.where(has_range, start, lists[low]),
        high: np.where(has_range, end, lists[high]),
        "mean": np.where(has_range, lists["mean"], scale.centre),
        "std": np.where(has_range, lists["std"], np.where(scale.spread == 0, flat_deviation, scale.spread)),
    }
