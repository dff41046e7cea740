"""Reads the three files of NVIDIA's processor: its settings, its statistics, and each tag's slot."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.hub import Folder
from paddle_embodied.layouts.keys import Fields
from paddle_embodied.models._groot.embodiments import Tags
from paddle_embodied.models._groot.layouts.tagged_robots import Rules, TaggedRobot, read_robot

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
