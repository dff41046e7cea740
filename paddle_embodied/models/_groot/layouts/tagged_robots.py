"""How NVIDIA's files describe the robot of one tag: its modality configs, and statistics for each joint group."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.layouts.keys import Fields
from paddle_embodied.models._groot.embodiments import EmbodimentConfig
from paddle_embodied.robots.embodiment import JointGroups, side_by_side
from paddle_embodied.robots.scaling import READS, Normalizer
from paddle_embodied.robots.statistics import NAMES, Summary

# A range counts as empty if its ends are nearly equal.
NVIDIA = Normalizer(
    is_empty=lambda low, high: np.isclose(high, low), ends_of_empty=lambda *ends: (np.mean(ends, 0),) * 2
)


@dataclass(frozen=True)
class Rules:
    """Which parts of a description the folder's processor acts on."""

    relative_actions: bool
    sin_cos: bool
    mean_std: bool = True
    normalizer: Normalizer = NVIDIA


@dataclass(frozen=True)
class TaggedRobot:
    """Its state and its action are their groups side by side, in the model's order."""

    cameras: tuple[str, ...]
    state_groups: JointGroups
    action_groups: JointGroups
    settings: EmbodimentConfig
    summaries: Mapping[str, Summary]
    frame_offsets: tuple[int, ...] = (0,)


def width_of(groups: JointGroups) -> int:
    return max((end for _, end in groups.values()), default=0)


def read_robot(tag: str, slot: int | None, modalities: Any, statistics: Any, rules: Rules, where: str) -> TaggedRobot:
    where = f"'{tag}' in {where}"
    try:
        return _read_robot(EmbodimentConfig(tag, slot), Fields(modalities, where), statistics, rules)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise UserError(f"{where} is not described in GR00T's format ({error!r}).") from None


def _read_robot(settings: EmbodimentConfig, modalities: Fields, statistics: Any, rules: Rules) -> TaggedRobot:
    video, state, action = (
        Fields(modalities.take(kind, {}), f"The {kind} of {modalities.where}") for kind in ("video", "state", "action")
    )
    # The name of the prompt in NVIDIA's requests, and inputs that only training reads.
    modalities.ignore("language", "mask", "rl_info")
    state_names, action_names = state.take("modality_keys"), action.take("modality_keys")
    state.expect("delta_indices", [0])
    steps = action.take("delta_indices")
    if not steps or steps != list(range(len(steps))):
        raise action.refusal("delta_indices", steps, "a chunk must be consecutive steps from the present one")
    if rules.relative_actions:
        settings = dataclasses.replace(settings, **_relative_settings(action, action_names))
    settings = dataclasses.replace(
        settings,
        horizon=len(steps),
        mean_std_state=_listed(state, "mean_std_embedding_keys", state_names, rules.mean_std),
        mean_std_action=_listed(action, "mean_std_embedding_keys", action_names, rules.mean_std),
        sin_cos_state=_listed(state, "sin_cos_embedding_keys", state_names, rules.sin_cos),
    )
    cameras, frame_offsets = video.take("modality_keys", ()), video.take("delta_indices", [0])
    for part in (video, state, action):
        part.ignore("sin_cos_embedding_keys", "mean_std_embedding_keys", "action_configs")  # where they do nothing
        part.finish()
    modalities.finish()

    states, actions = (
        {name: statistics[kind][name] for name in names}
        for kind, names in (("state", state_names), ("action", action_names))
    )
    parts = {"state": states, "action": actions}
    if settings.relative_groups:
        by_step = actions | {name: statistics["relative_action"][name] for name in settings.relative_groups}
        parts["action_by_step"] = {name: _for_steps(group, len(steps)) for name, group in by_step.items()}
    summaries = {kind: _joined(groups, rules.normalizer, modalities.where) for kind, groups in parts.items()}
    return TaggedRobot(tuple(cameras), _columns(states), _columns(actions), settings, summaries, tuple(frame_offsets))


def _listed(modality: Fields, key: str, groups: Sequence[str], applies: bool) -> tuple[str, ...]:
    names = modality.take(key, None) or ()
    return tuple(name for name in groups if name in names) if applies else ()


def _relative_settings(action: Fields, names: Sequence[str]) -> dict[str, Any]:
    joints, poses, references = [], [], {}
    for name, stored in zip(names, action.take("action_configs", None) or (), strict=False):
        form = Fields(stored, f"The group '{name}' of {action.where}")
        if form.take("rep").lower() != "relative":  # a DELTA is stored as one, and is learnt as it is
            continue
        rotation = form.take("format", "DEFAULT")
        if form.take("type").lower() == "eef":
            if rotation.lower() not in ("xyz_rot6d", "xyz+rot6d"):
                raise form.refusal("format", rotation, "a relative pose must be XYZ_ROT6D")
            poses.append(name)
        else:
            joints.append(name)
        reference = form.take("state_key", None) or name
        if reference != name:
            references[name] = reference
        form.finish()
    return {"relative": tuple(joints), "relative_poses": tuple(poses), "relative_to": references}


def _for_steps(group: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """With a row for each step."""
    if np.ndim(group["min"]) == 1:
        return {name: np.tile(values, (steps, 1)) for name, values in group.items()}
    require(len(group["min"]) >= steps, f"The relative statistics cover fewer steps than the horizon of {steps}.")
    return {name: group[name][:steps] for name in NAMES if name in group}


def _joined(groups: Mapping[str, Any], normalizer: Normalizer, where: str) -> Summary:
    names = [name for name in NAMES if all(name in group for group in groups.values())]
    lists = {name: np.concatenate([group[name] for group in groups.values()], -1) for name in names}
    return Summary.published(lists, normalizer, f"The statistics of {where}", READS["min_max"])


def _columns(groups: Mapping[str, Any]) -> JointGroups:
    return side_by_side({name: len(group["min"]) for name, group in groups.items()})
