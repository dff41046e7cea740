"""Reads the three files of NVIDIA's processor: its settings, and each tag's joint groups, statistics and slot."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.hub import Folder
from paddle_embodied.layouts.keys import Fields
from paddle_embodied.models._groot.embodiments import EmbodimentConfig, Tags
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
    frames = video.take("delta_indices", [0])
    if frames[-1:] != [0] or frames != sorted(frames):
        raise video.refusal("delta_indices", frames, "the frames must lead up to the present one")
    if rules.relative_actions:
        settings = dataclasses.replace(settings, **_relative_settings(action, action_names))
    settings = dataclasses.replace(
        settings,
        horizon=len(steps),
        frames=tuple(frames),
        mean_std_state=_listed(state, "mean_std_embedding_keys", state_names, rules.mean_std),
        mean_std_action=_listed(action, "mean_std_embedding_keys", action_names, rules.mean_std),
        sin_cos_state=_listed(state, "sin_cos_embedding_keys", state_names, rules.sin_cos),
    )
    cameras = video.take("modality_keys", ())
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
    return TaggedRobot(tuple(cameras), _columns(states), _columns(actions), settings, summaries)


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


PROCESSOR, STATISTICS, EMBODIMENT_IDS = "processor_config.json", "statistics.json", "embodiment_id.json"


@dataclass(frozen=True)
class ProcessorFiles:
    slots: Mapping[str, int]
    settings: dict[str, Any] = field(default_factory=dict)  # ours
    tagged: dict[str, TaggedRobot] = field(default_factory=dict)
    # A base model describes many robots. One that cannot be honoured matters only to whoever asks for it.
    unusable: dict[str, str] = field(default_factory=dict)  # tag -> why


def read_processor_files(folder: Folder, tags: Tags, pads: bool = False) -> ProcessorFiles:
    """`pads` is for a processor that does not say whether it pads views to a square, as that of N1.6 cannot."""
    # The top folder of NVIDIA's training run has these files one level down.
    start = "" if folder.has(PROCESSOR) else "processor/"
    if not folder.has(start + PROCESSOR):
        return ProcessorFiles(tags.slots)
    where = folder.location(start + PROCESSOR)
    options = Fields(Fields(folder.read_json(start + PROCESSOR), where).take("processor_kwargs"), where)
    statistics, own_slots = (_optional_mapping(folder, start + name) for name in (STATISTICS, EMBODIMENT_IDS))
    files = ProcessorFiles({**tags.slots, **own_slots}, _read_settings(options, pads))
    rules = Rules(options.take("use_relative_action", False), options.take("apply_sincos_state_encoding", False))
    excludes_state = options.take("exclude_state", False)
    modalities = options.take("modality_configs")
    options.finish()
    require(isinstance(modalities, Mapping), f"`modality_configs` in {where} must have an entry for each tag.")

    for tag in modalities:
        if tag not in statistics or tag not in files.slots:
            continue
        try:
            robot = read_robot(tag, files.slots[tag], modalities[tag], statistics[tag], rules, str(folder))
        except UserError as error:
            files.unusable[tag] = str(error)
        else:
            files.tagged[tag] = _without_state(robot) if excludes_state else robot
    return files


def _optional_mapping(folder: Folder, name: str) -> Mapping[str, Any]:
    values = folder.read_json(name) if folder.has(name) else {}
    require(isinstance(values, Mapping), f"{folder.location(name)} must have an entry for each tag.")
    return values


def _read_settings(options: Fields, pads: bool) -> dict[str, Any]:
    if not options.take("use_albumentations", False):
        raise options.refusal("use_albumentations", False, "only the resizing of NVIDIA's recipes can be")
    options.expect("use_mean_std", False)
    options.ignore("random_rotation_angle", "color_jitter_params", "extra_augmentation_config", "state_dropout_prob")
    options.ignore("model_name", "model_type", "max_state_dim", "max_action_dim", "max_action_horizon")  # the model's
    return read_image_settings(options, 256, 0.95) | {
        "pad_to_square": options.take("letter_box_transform", pads),
        "formalize_language": options.take("formalize_language", True),
        "scaling": "q99" if options.take("use_percentiles", False) else "min_max",
        "clip_outliers": options.take("clip_outliers", True),
    }


def read_image_settings(options: Fields, default_edge: int | None, default_fraction: float | None) -> dict[str, Any]:
    """An edge and a share of it, or else the sizes from which those follow."""
    target, crop = options.take("image_target_size", None), options.take("image_crop_size", None)
    edge, fraction = options.take("shortest_image_edge", default_edge), options.take("crop_fraction", default_fraction)
    require(edge or target, f"{options.where} has neither `shortest_image_edge` nor `image_target_size`.")
    if fraction is None:
        fraction = crop[0] / target[0] if crop and target else 1
    return {"image_edge": edge or target[0], "crop_fraction": fraction}


def _without_state(robot: TaggedRobot) -> TaggedRobot:
    """The model is given zeros. Relative actions still start from the real state."""
    settings = dataclasses.replace(robot.settings, state_groups=(), mean_std_state=(), sin_cos_state=())
    summaries = {kind: summary for kind, summary in robot.summaries.items() if kind != "state"}
    return dataclasses.replace(robot, settings=settings, summaries=summaries)
