"""Reads the statistics beside NVIDIA's weights, after checking that a robot is set up as the checkpoint expects."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import read_json
from paddle_embodied.core.statistics import Statistics, Summary
from paddle_embodied.models._groot.embodiments import Embodiment, Groups

logger = logging.getLogger(__name__)
_FIGURES = [field.name for field in dataclasses.fields(Summary)]
_OR_OWN = "To use the dataset's own statistics instead, set model.use_shipped_statistics=false."


def read_statistics(folder: Path, embodiments: Iterable[Embodiment]) -> Statistics:
    """For each robot whose tag the checkpoint has statistics for."""
    files = [folder / name for name in ("statistics.json", "processor_config.json", "embodiment_id.json")]
    contents: list[Any] = [read_json(file) if file.is_file() else {} for file in files]
    stored, processor, slots = contents
    found = {}
    for robot in embodiments:
        try:
            if processor and robot.tag in stored:
                options = processor["processor_kwargs"]
                _check_settings(robot, options, slots, folder)
                found[robot.name] = _summaries(robot, stored[robot.tag], options["modality_configs"][robot.tag])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{files[0]} and {files[1].name} do not describe '{robot.tag}' in GR00T's format ({error!r}). {_OR_OWN}"
            ) from None
        source = f"the checkpoint's statistics for '{robot.tag}'" if robot.name in found else "its dataset's statistics"
        logger.info(f"'{robot.name}' continues from the weights in slot {robot.slot}, with {source}.")
    return found


def _check_settings(robot: Embodiment, options: Mapping[str, Any], slots: Mapping[str, int], folder: Path) -> None:
    state, action = (options["modality_configs"][robot.tag][kind] for kind in ("state", "action"))
    forms = (action.get("action_configs") or ()) if options.get("use_relative_action") else ()
    relative = {
        name: form
        for name, form in zip(action["modality_keys"], forms, strict=False)
        if form["rep"].lower() == "relative"
    }
    poses = {name for name, form in relative.items() if form["type"].lower() == "eef"}
    expected = {
        "relative": set(relative) - poses,
        "relative_poses": poses,
        "mean_std_state": state.get("mean_std_embedding_keys"),
        "mean_std_action": action.get("mean_std_embedding_keys"),
        "sin_cos_state": options.get("apply_sincos_state_encoding") and state.get("sin_cos_embedding_keys"),
    }
    own = robot.settings
    mends: dict[str, Any] = {
        key: sorted(names or ()) for key, names in expected.items() if set(names or ()) != set(getattr(own, key))
    }
    references = {name: form.get("state_key") or name for name, form in relative.items()}
    if any(own.relative_to.get(name, name) != reference for name, reference in references.items()):
        mends["relative_to"] = references
    for key, groups, names in (("state_groups", robot.state, state), ("action_groups", robot.action, action)):
        wanted = names["modality_keys"]
        if set(wanted) <= set(groups.named) and groups.stored(wanted) != groups.columns:
            mends[key] = wanted
    if relative and robot.horizon > len(action["delta_indices"]):
        mends["horizon"] = len(action["delta_indices"])
    if slots.get(str(robot.tag), robot.slot) != robot.slot:
        mends["slot"] = slots[str(robot.tag)]
    scaling = "q99" if options.get("use_percentiles") else "min_max"
    lines = [f"  model.embodiment.{key}: {value}" for key, value in mends.items()]
    lines += [f"  model.scaling: {scaling}"] * (scaling != robot.scaling)
    require(not lines, "\n".join([f"{folder} was trained on '{robot.tag}' with other settings. Set:", *lines, _OR_OWN]))


def _group(figures: Mapping[str, Any], by_quantiles: bool) -> Summary:
    summary = Summary.from_json({"q01": figures["min"], "q99": figures["max"], **figures})
    if not all(np.isfinite(values).all() and values.shape == summary.min.shape for values in vars(summary).values()):
        raise ValueError("figures that are uneven or not finite")
    # These weights were trained on zeros wherever the quantiles are equal, however much the joint moved.
    still = by_quantiles & (summary.q01 == summary.q99)
    pinned = {name: np.where(still, summary.q01, getattr(summary, name)) for name in ("mean", "min", "max")}
    return dataclasses.replace(summary, **pinned)


def _joined(parts: Sequence[Summary], groups: Groups, steps: int | None = None) -> Summary:
    """Side by side. With `steps`, each figure has a row a step."""
    width = sum(part.min.shape[-1] for part in parts)
    require(
        width == len(groups.columns),
        f"The checkpoint's statistics have {width} columns, and the {groups.what} has {len(groups.columns)}. {_OR_OWN}",
    )

    def rows(values: np.ndarray) -> np.ndarray:
        if steps is None:
            return values
        return np.broadcast_to(values[:steps] if values.ndim == 2 else values, (steps, values.shape[-1]))

    return Summary(**{name: np.concatenate([rows(getattr(part, name)) for part in parts], -1) for name in _FIGURES})


def _summaries(robot: Embodiment, stored: Mapping[str, Any], modalities: Mapping[str, Any]) -> dict[str, Summary]:
    def parts(kind: str, by_deviation: Sequence[str]) -> dict[str, Summary]:
        names = modalities[kind]["modality_keys"]
        return {n: _group(stored[kind][n], robot.scaling == "q99" and n not in by_deviation) for n in names}

    state, action = parts("state", robot.settings.mean_std_state), parts("action", robot.settings.mean_std_action)
    summaries = {"action": _joined(list(action.values()), robot.action)}
    if state or robot.state.columns:
        summaries["state"] = _joined(list(state.values()), robot.state)
    if robot.relative:
        action |= {name: _group(stored["relative_action"][name], False) for name in robot.relative_groups}
        summaries["action_by_step"] = _joined(list(action.values()), robot.action, robot.horizon)
    return summaries
