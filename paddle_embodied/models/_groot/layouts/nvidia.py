"""Reads and writes Isaac-GR00T's folder. Each version adds what concerns its backbone."""

import abc
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from paddle_embodied.core.config_files import merge
from paddle_embodied.core.errors import UserError, brief, require, unknown
from paddle_embodied.core.files import write_json
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Export, Origin, Published, Request, WritableLayout, cannot_express
from paddle_embodied.core.sample import Robot
from paddle_embodied.layouts.keys import Fields, Table, says
from paddle_embodied.layouts.transformers import finish_config
from paddle_embodied.models._groot.config import GrootConfig
from paddle_embodied.models._groot.embodiments import NEW_TAG, Tags
from paddle_embodied.models._groot.family import Groot
from paddle_embodied.models._groot.layouts.descriptions import Described, describe
from paddle_embodied.models._groot.layouts.network import network_config, read_network
from paddle_embodied.models._groot.layouts.processor_files import (
    EMBODIMENT_IDS,
    PROCESSOR,
    STATISTICS,
    ProcessorFiles,
    TaggedRobot,
    read_processor_files,
    width_of,
)
from paddle_embodied.models._groot.processing import with_short_side
from paddle_embodied.robots.conventions import Conventions
from paddle_embodied.robots.scaling import READS

logger = logging.getLogger(__name__)

CONFIG = "config.json"
LIBERO_TAGS = ("libero_sim", "libero_panda")
# NVIDIA's LIBERO data has the gripper from 0 (closed) to 1 (open), and its evaluation runs 8 actions of each chunk.
_LIBERO = Conventions(gripper="openness", replan_steps=8)


class NvidiaLayout(WritableLayout):
    name = "groot"
    model_type: ClassVar[str]
    tags: ClassVar[Tags]
    pretraining_tags: ClassVar[frozenset[str]]  # a fine-tune keeps the descriptions of these beside its own
    sizes: ClassVar[Table]
    head_layers: ClassVar[int]  # where the file is silent
    keeps_statistics: ClassVar[bool]

    @abc.abstractmethod
    def read_backbone(self, folder: Folder, config: Fields, model: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        """More settings, given the `model` so far, and the tokenizer's location."""

    @abc.abstractmethod
    def write_backbone(self, export: Export, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        """More keys for `config.json` and for the processor. It refuses what this version's loader cannot do."""

    def recognises(self, folder: Folder) -> bool:
        return says(folder, "model_type") == self.model_type

    def read(self, folder: Folder, request: Request) -> Origin:
        require(
            not request.robot.statistics, f"{folder} keeps its statistics in {STATISTICS}. Leave robot.statistics out."
        )
        config = Fields.of(folder, CONFIG)
        files = read_processor_files(folder, self.tags, pads=bool(says(folder, "letter_box_transform")))
        model = read_network(config, self.sizes, self.head_layers) | files.settings
        backbone, tokenizer = self.read_backbone(folder, config, model)
        finish_config(config)

        fine_tuned = [tag for tag in (*files.tagged, *files.unusable) if tag not in self.pretraining_tags]
        own_tag = fine_tuned[0] if len(fine_tuned) == 1 else None
        served, missing = (
            (files.tagged, {}) if request.run else _served_robots(files, request.robot.embodiment, own_tag, folder)
        )
        edge = model.get("image_edge", GrootConfig.image_edge)
        robots = [_robot(tag, tagged, edge, request, tag in (own_tag, NEW_TAG)) for tag, tagged in served.items()]
        origin = Published(
            merge(model, backbone),
            tokenizer=tokenizer,
            robots=robots,
            statistics={tag: tagged.summaries for tag, tagged in served.items()},
            missing=missing,
            keeps_statistics=keeps_statistics(request, self.keeps_statistics),
            robot_settings={tag: dataclasses.asdict(tagged.settings) for tag, tagged in served.items()},
        )
        return self._for_training(origin, files) if request.run else origin

    def _for_training(self, origin: Origin, files: ProcessorFiles) -> Origin:
        """A run may also start from the weights of a tag that is not described, or not in a way that can be served."""
        bare = {
            tag: {"tag": tag, "slot": slot}
            for tag, slot in files.slots.items()
            if tag not in files.tagged and (tag in files.unusable or slot != self.tags.slots.get(tag))
        }
        caveats = {tag: f"Its settings and statistics are not passed on. {why}" for tag, why in files.unusable.items()}
        return origin.replace(
            robots=[*origin.robots, *(Robot(tag, {}, 0, 0, None) for tag in bare)],
            robot_settings={**origin.robot_settings, **bare},
            caveats=caveats,
        )

    def write(self, export: Export, folder: Path) -> None:
        family: Groot = export.model
        tags = self._export_tags(family, export.embodiment)
        described = {}
        for name, tag in tags.items():
            described[tag] = describe(family, name, export.statistics[name], self.name)
            _check_robot(family, name, described[tag])
        more_config, more_options = self.write_backbone(export, folder)
        options = _processor_options(family, {tag: item.modalities for tag, item in described.items()}) | more_options
        write_json(folder / CONFIG, network_config(family, self.model_type) | more_config)
        write_json(folder / PROCESSOR, {"processor_class": f"{self.model_type}Processor", "processor_kwargs": options})
        write_json(folder / STATISTICS, {tag: item.statistics for tag, item in described.items()})
        write_json(folder / EMBODIMENT_IDS, {tag: family.embodiments[name].slot for name, tag in tags.items()})
        export.save_tensors(folder / "model.safetensors", export.tensors, sharded=True)
        for name, tag in tags.items():
            keys = {kind: described[tag].modalities[kind]["modality_keys"] for kind in ("video", "state", "action")}
            logger.info(f"Isaac-GR00T knows '{name}' by the tag {tag}, with the keys {keys}.")

    def _export_tags(self, family: Groot, only: str | None) -> dict[str, str]:
        """By robot. NVIDIA's policy takes only the tags in its code, so any other robot is `new_embodiment`."""
        names = [only] if only else list(family.robots)
        tags = {name: family.tag(name) if family.tag(name) in self.tags.slots else NEW_TAG for name in names}
        sharing = [name for name, tag in tags.items() if list(tags.values()).count(tag) > 1]
        require(
            not sharing,
            f"In the {self.name} layout, {brief(sharing)} would have the same tag. "
            "Export one at a time, with robot.embodiment=NAME.",
        )
        return tags


def keeps_statistics(request: Request, usual: bool) -> bool:
    is_given = isinstance(request.run, GrootConfig) and "use_shipped_statistics" in request.model
    return request.run.use_shipped_statistics if is_given else usual  # type: ignore[union-attr]


def _served_robots(
    files: ProcessorFiles, asked: str | None, own_tag: str | None, folder: Folder
) -> tuple[dict[str, TaggedRobot], dict[str, str]]:
    """The robot that was asked for, else the fine-tuned one, else all that can be served. Then `Published.missing`."""
    usable, refusals = files.tagged, files.unusable
    if asked in refusals:
        raise UserError(refusals[str(asked)])
    if asked and asked not in usable:
        raise unknown(f"robot.embodiment for {folder}:", asked, usable)
    wanted = asked or own_tag
    served = {tag: tagged for tag, tagged in usable.items() if wanted in (None, tag)}
    if served:
        return served, {}
    reason = refusals.get(wanted or "") or next(
        iter(refusals.values()), f"It has no robot in {PROCESSOR} and {STATISTICS}."
    )
    return {}, {"robot.embodiment": f"a tag that can be served (it has: {brief(usable)}). {reason}"}


def _robot(tag: str, tagged: TaggedRobot, edge: int, request: Request, is_fine_tuned: bool) -> Robot:
    cameras = request.robot.cameras or tagged.cameras
    require(
        len(cameras) <= len(tagged.cameras),
        f"robot.cameras names {len(cameras)} cameras, and '{tag}' has {len(tagged.cameras)}: {brief(tagged.cameras)}.",
    )
    return Robot(
        tag,
        dict.fromkeys(cameras, (edge, edge)),
        width_of(tagged.state_groups),
        width_of(tagged.action_groups),
        None,
        tagged.state_groups,
        tagged.action_groups,
        _LIBERO if tag in LIBERO_TAGS else Conventions(),
        takes_any_size=True,
        unknown=("name",) if is_fine_tuned else (),  # its tag need not be what the user's dataset calls it
    )


def _check_robot(family: Groot, name: str, described: Described) -> None:
    config, layout = family.config, NvidiaLayout.name
    if family.settings(name).libero_gripper:
        raise cannot_express(layout, "model.embodiment.libero_gripper")
    if config.default_instruction != type(config).default_instruction:
        raise cannot_express(layout, "model.default_instruction")
    shapes = {with_short_side(size, config.image_edge) for size in family.robots[name].active_cameras.values()}
    if len(shapes) > 1 and not config.pad_to_square:
        raise cannot_express(layout, f"the cameras of '{name}', whose proportions differ, without model.pad_to_square")
    low, high = READS[config.scaling]
    for group, lists in described.statistics["state"].items():
        starts, ends = np.array(lists[low]), np.array(lists[high])
        if (np.isclose(ends, starts) & (ends != starts)).any():  # NVIDIA would give the model 0 for such a column
            raise cannot_express(layout, f"the state group '{group}', which moves by under 1e-5 of its value")


def _processor_options(family: Groot, modalities: Mapping[str, Any]) -> dict[str, Any]:
    config = family.config
    return {
        "modality_configs": modalities,
        "use_albumentations": True,
        "shortest_image_edge": config.image_edge,
        "crop_fraction": config.crop_fraction,
        # Isaac-GR00T prefers the two settings above. LeRobot reads those only if there is a target size.
        "image_target_size": [config.image_edge] * 2,
        "image_crop_size": [int(config.image_edge * config.crop_fraction)] * 2,
        "random_rotation_angle": None,
        "color_jitter_params": dict(
            zip(("brightness", "contrast", "saturation", "hue"), config.color_jitter, strict=True)
        ),
        "formalize_language": config.formalize_language,
        "max_state_dim": family.width("state"),
        "max_action_dim": family.width("action"),
        "max_action_horizon": config.action_horizon,
        "use_percentiles": config.scaling == "q99",
        "clip_outliers": config.clip_outliers,
        "apply_sincos_state_encoding": True,
        "use_relative_action": any(family.settings(name).relative_groups for name in family.robots),
    }
