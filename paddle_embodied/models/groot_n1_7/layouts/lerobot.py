"""N1.7 as LeRobot's `GrootPolicy` saves it. The statistics are in its steps that pack inputs and decode actions."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.config_files import merge
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.files import write_json
from paddle_embodied.core.hub import Folder, open_folder
from paddle_embodied.core.layouts import Export, Origin, Request
from paddle_embodied.layouts import paths
from paddle_embodied.layouts.keys import Always, Fields, Fixed, Key, read_keys, says, write_keys
from paddle_embodied.layouts.lerobot.layout import LeRobotLayout
from paddle_embodied.layouts.lerobot.normalizer import ACTION, STATE, normalization_mapping
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.steps import LAYOUT, RENAME, TO_BATCH, TO_DEVICE, Step, StoredStep
from paddle_embodied.layouts.lerobot.writing import NewPolicy
from paddle_embodied.layouts.transformers import finish_config
from paddle_embodied.models._groot.embodiments import NEW_TAG, EmbodimentConfig
from paddle_embodied.models._groot.family import Groot
from paddle_embodied.models._groot.layouts.descriptions import Described, describe
from paddle_embodied.models._groot.layouts.network import network_config, ramp_keys, read_network, read_ramp
from paddle_embodied.models._groot.layouts.nvidia import keeps_statistics
from paddle_embodied.models._groot.layouts.processor_files import (
    Rules,
    TaggedRobot,
    read_image_settings,
    read_robot,
    width_of,
)
from paddle_embodied.models.groot_n1_7.config import TAGS, GrootN17Config
from paddle_embodied.models.groot_n1_7.layouts import backbone
from paddle_embodied.models.groot_n1_7.layouts.nvidia import GrootN17Layout, backbone_keys
from paddle_embodied.robots.matching import camera_for, camera_key
from paddle_embodied.robots.scaling import READS, Normalizer
from paddle_embodied.robots.statistics import Summary

logger = logging.getLogger(__name__)
BASE = "nvidia/GR00T-N1.7-3B"
PACK, ENCODE = "groot_n1_7_pack_inputs_v1", "groot_n1_7_vlm_encode_v1"
DECODE, UNPACK = "groot_n1_7_action_decode_v1", "groot_action_unpack_unnormalize_v2"
_OWN_BASE = "base_model"
_SMALL_TENSOR = "action_head.vlln.weight"
_PACK_KEYS = (
    Key("formalize_language", "formalize_language", True),
    Key("clip_outliers", "clip_outliers", True),
    Fixed("state_horizon", 1, written=True),
    Fixed("language_key", "task", written=True),
    Fixed("normalize_min_max", True, written=True),
    # These concern training, in which LeRobot pads and scales the targets. The decoding step has its own copies.
    "action_horizon valid_action_horizon max_state_dim max_action_dim state_dropout_prob use_percentiles raw_stats",
    "modality_config",
)


class GrootLeRobotLayout(LeRobotLayout):
    policy_type = "groot"
    before = (RENAME, TO_BATCH, PACK, ENCODE, TO_DEVICE)
    after = (DECODE, UNPACK, TO_DEVICE)
    table = (
        Always("default_instruction", GrootN17Config.default_instruction),
        "tune_llm tune_visual tune_projector tune_diffusion_model tune_vlln tune_top_llm_layers warmup_ratio use_bf16",
        "model_params_fp32 use_flash_attention",
        # The steps hold what these meant when the policy was set up.
        "max_state_dim max_action_dim use_relative_actions relative_exclude_joints",
        # LeRobot keeps these only so that older files still parse.
        "image_size lora_rank lora_alpha lora_dropout lora_full_model video_backend dataset_paths output_dir resume",
        "balance_dataset_weights balance_trajectory_weights save_steps max_steps batch_size dataloader_num_workers",
        "report_to",
    )

    def read(self, folder: Folder, request: Request) -> Origin:
        require(
            not says(folder, "tokenizer_assets_repo"), f"{folder} holds GR00T N1.5. Only N1.6 and N1.7 are supported."
        )
        require(
            not request.robot.statistics, f"{folder} keeps its statistics in its steps. Leave robot.statistics out."
        )
        return super().read(folder, request).replace(keeps_statistics=keeps_statistics(request, True))

    def camera_features(self, saved: SavedPolicy) -> Sequence[str]:
        """Those that the pack step's keys match, in that order. If they match none, all of them, sorted."""
        keys = saved.required(PACK).take("video_modality_keys", None) or ()
        matched = [camera_for(key, saved.cameras, EmbodimentConfig.camera_aliases) for key in keys]
        return [feature for feature in matched if feature] or sorted(saved.cameras)

    def complete(self, saved: SavedPolicy) -> None:
        config, model = saved.config, saved.model
        config.ignore("tokenizer_assets_repo")
        model |= _read_base(saved, config.take("base_model_path", None) or BASE) | read_ramp(config)
        model["inference_steps"] = config.take("num_inference_timesteps", None) or model["inference_steps"]
        tag = config.take("embodiment_tag", NEW_TAG)
        # A run learns the data's own gripper values, and so returns those.
        converts_gripper = _converts_gripper(config, tag) and not saved.request.run
        # LeRobot takes the 50 steps that N1.5 had for 40.
        chunk, executed = (
            40 if n == 50 else n for n in (config.take(key, 40) for key in ("chunk_size", "n_action_steps"))
        )
        if not saved.has_steps:  # weights alone, which can only be trained further
            saved.tokenizer = backbone.COSMOS
            saved.missing["robot.statistics"] = "not enough here: the folder needs its policy_preprocessor.json"
            return
        location = saved.tokenizer = _find_backbone(saved, saved.required(ENCODE))
        model |= _read_views(saved.required(ENCODE)) | read_keys(saved.required(PACK), _PACK_KEYS)
        model["min_image_pixels"] = backbone.read_min_pixels(location, model["image_edge"], model)
        # For a base model that saw earlier frames, LeRobot repeats the present one.
        frames = (0,) * (saved.required(PACK).take_as("video_horizon", int) or 1)
        model["scaling"], tagged = _read_robot(saved, saved.steps[PACK])
        horizon = min(chunk, tagged.settings.horizon or chunk, model["action_horizon"])
        if converts_gripper:
            _check_gripper(tagged, saved)
            saved.conventions["gripper"] = "native"
        model["embodiment"] = dataclasses.asdict(tagged.settings) | {
            "horizon": horizon,
            "frames": frames,
            "libero_gripper": converts_gripper,
        }
        model["replan_steps"] = min(executed, horizon, 8 if tag == "libero_sim" else horizon)
        saved.change_robot(state_groups=tagged.state_groups, action_groups=tagged.action_groups)
        saved.summaries = tagged.summaries

    def write_extras(self, new: NewPolicy) -> None:
        family, config, name = new.family, new.config, new.robot.embodiment
        own, horizon, tag = family.settings(name), family.horizon(new.robot), family.tag(name)
        described = describe(family, name, new.summaries, LAYOUT)
        _check(new, described)
        location = backbone.write_backbone(new.export, new.folder, LAYOUT)
        gripper, is_relative = "libero" if own.libero_gripper else None, bool(own.relative_groups)
        widths = {"max_state_dim": family.width("state"), "max_action_dim": family.width("action")}
        new.rename_cameras([f"observation.images.{camera_key(camera)}" for camera in new.robot.active_cameras])
        new.keys |= (
            widths
            | ramp_keys(config.rtc)
            | {
                "base_model_path": _write_base(new.export, new.folder, location),
                "embodiment_tag": tag,
                "action_decode_transform": gripper or "none",
                "chunk_size": horizon,
                "n_action_steps": horizon,
                "num_inference_timesteps": config.inference_steps,
                "use_relative_actions": is_relative,
                "normalization_mapping": normalization_mapping("identity"),
            }
        )
        shared = {
            "raw_stats": described.statistics,
            "modality_config": described.modalities,
            "use_percentiles": config.scaling == "q99",
        }
        pack = write_keys(config, _PACK_KEYS) | {
            "action_horizon": config.action_horizon,
            "valid_action_horizon": horizon,
            "video_horizon": len(own.frames),
            "embodiment_tag": tag,
            "embodiment_mapping": {**TAGS.first, tag: new.embodiment.slot},
            "state_dropout_prob": config.state_dropout,
            "video_modality_keys": described.modalities["video"]["modality_keys"],
        }
        decode = {
            "env_action_dim": new.robot.action_dim,
            "use_relative_action": is_relative,
            "action_decode_transform": gripper,
        }
        new.steps |= {
            PACK: Step(pack | widths | shared, _pack_statistics(described, config.scaling)),
            ENCODE: Step(_view_options(config, location)),
            DECODE: Step(decode | shared),
            UNPACK: None,
        }
        new.tensors = {f"_groot_model.{key}": tensor for key, tensor in new.tensors.items()}
        del new.tensors["_groot_model.backbone.model.model.language_model.embed_tokens.weight"]  # it is `lm_head` there


def _find_backbone(saved: SavedPolicy, config: Fields) -> str:
    return saved.find(config.take_as("model_name", str, backbone.COSMOS), "config.json", [backbone.COSMOS])


def _read_base(saved: SavedPolicy, name: str) -> dict[str, Any]:
    """LeRobot builds the network from the base model's `config.json`, and its own config has no sizes."""
    try:
        base, _ = open_folder(saved.find(name, "config.json", [BASE]), "base model")
        config = Fields.of(base, "config.json")
    except UserError as error:
        logger.warning(f"The sizes of {BASE} are assumed, because the policy's base model cannot be read. {error}")
        sizes = dataclasses.asdict(backbone.PUBLISHED)
        return {key: sizes[key] for key in ("vision", "action_horizon", "inference_steps")}
    model = read_network(config, GrootN17Layout.sizes, GrootN17Layout.head_layers)
    own = paths.within(base, str(says(base, "model_name")), "config.json")
    sizes = backbone.read_sizes(own or _find_backbone(saved, config))
    config.ignore("model_name")
    finish_config(config)
    return merge(model, sizes)


def _converts_gripper(config: Fields, tag: str) -> bool:
    """The config's choice overrides that of the steps."""
    stored = config.take("action_decode_transform", "auto")
    choice = str(stored or "none").lower()
    if choice not in ("auto", "none", "libero"):
        raise config.refusal("action_decode_transform", stored, "only 'libero' and 'none' can be")
    return choice == "libero" or (choice == "auto" and tag == "libero_sim")


def _check_gripper(tagged: TaggedRobot, saved: SavedPolicy) -> None:
    width = width_of(tagged.action_groups)
    is_last = tagged.action_groups.get("gripper") == (width - 1, width) or (
        len(tagged.action_groups) == 1 and width >= 7
    )
    if not is_last:
        raise saved.config.refusal("action_decode_transform", "libero", "the gripper must be the last action")


def _read_views(options: Fields) -> dict[str, Any]:
    options.ignore("device")
    target = options.take("image_target_size", None)
    if target is None:
        raise options.refusal("image_target_size", None, "frames must be resized")
    sizes = {key: options.take(key, None) for key in ("image_crop_size", "shortest_image_edge", "crop_fraction")}
    settings = read_image_settings(Fields(sizes | {"image_target_size": target}, options.where), None, None)
    stretches = not options.take("use_albumentations", False)
    if stretches and list(target) != [settings["image_edge"]] * 2:
        raise options.refusal("image_target_size", target, "it must be the square of `shortest_image_edge`")
    return settings | {"stretch_to_square": stretches, "pad_to_square": options.take("letter_box_transform", False)}


def _read_robot(saved: SavedPolicy, pack: StoredStep) -> tuple[str, TaggedRobot]:
    """The scaling, and the robot without its cameras."""
    options = pack.config
    tag = options.take("embodiment_tag", NEW_TAG)
    slot = options.take("embodiment_mapping", TAGS.first).get(tag, 0)
    state_dim, action_dim = saved.robot.state_dim, saved.robot.action_dim

    if decode := saved.steps.get(DECODE):
        options = decode.config
        options.ignore("action_decode_transform")
        scaling = "q99" if options.take("use_percentiles", False) else "min_max"
        rules = Rules(
            options.take("use_relative_action", False), sin_cos=False, mean_std=False, normalizer=Normalizer()
        )
        tagged = read_robot(tag, slot, options.take("modality_config"), options.take("raw_stats"), rules, options.where)
    else:
        require(UNPACK in saved.steps, f"{saved.folder} has no step that decodes actions. Is the download complete?")
        unpack = saved.steps[UNPACK]
        options, scaling = unpack.config, "min_max"
        options.expect("normalize_min_max", True)
        options.ignore("libero_gripper_action", "libero_gripper_binarize")
        if not options.take("clip_normalized_action", False):
            raise options.refusal("clip_normalized_action", False, "predictions are always clipped to their range")
        summaries = {"action": _stored_summary(unpack, ACTION, action_dim, scaling)}
        groups = {"state": (0, state_dim)}, {"action": (0, action_dim)}
        tagged = TaggedRobot((), *groups, EmbodimentConfig(tag, slot), summaries)
    widths = {options.take("env_action_dim", 0) or action_dim, width_of(tagged.action_groups), action_dim}
    require(len(widths) == 1, f"{options.where} and the policy's config differ on the action's width: {brief(widths)}.")

    state_groups = dict(tagged.state_groups)
    if width_of(state_groups) < state_dim:  # LeRobot names state groups only for the action's columns
        state_groups["rest"] = (width_of(state_groups), state_dim)
    state = _stored_summary(pack, STATE, state_dim, scaling, tagged.summaries.get("state"))
    return scaling, dataclasses.replace(
        tagged, state_groups=state_groups, summaries={**tagged.summaries, "state": state}
    )


def _stored_summary(
    step: StoredStep, feature: str, width: int, scaling: str, described: Summary | None = None
) -> Summary:
    """From a step's file, whose `min` and `max` are the range that it scales by, even if they are percentiles."""
    stored = {name.removeprefix(f"{feature}."): values for name, values in step.state().items()}
    require("min" in stored and "max" in stored, f"{step.config.where} has no statistics for {feature}.")
    low, high = np.zeros(width), np.ones(width)  # LeRobot's range for columns that the file lacks
    count = min(width, stored["min"].size)
    low[:count], high[:count] = stored["min"].ravel()[:count], stored["max"].ravel()[:count]
    others = stored if described is None else described.by_name
    lists = {name: values for name, values in others.items() if values.shape == (width,) and np.isfinite(values).all()}
    lists |= dict(zip(READS[scaling], (low, high), strict=True))
    return Summary.published(lists, Normalizer(), f"The statistics for {feature} in {step.config.where}")


def _check(new: NewPolicy, described: Described) -> None:
    robot, own = new.robot, new.family.settings(new.robot.embodiment)
    last_group = described.modalities["action"]["modality_keys"][-1]
    new.refuse(
        {
            **{
                f"model.embodiment.{key}": getattr(own, key)
                for key in ("mean_std_state", "mean_std_action", "sin_cos_state")
            },
            **{
                f"model.embodiment.{kind}_groups that leaves columns out or reorders them": not own.groups(
                    robot, kind
                ).is_whole
                for kind in ("state", "action")
            },
            "model.embodiment.libero_gripper, unless the last action group is named gripper": own.libero_gripper
            and last_group != "gripper",
            "model.embodiment.frames, because LeRobot gives GR00T no earlier ones": any(own.frames),
            "a horizon of 50, which LeRobot changes to 40": new.family.horizon(robot) == 50,
            "cameras of different sizes, because LeRobot stacks their frames": len(set(new.cameras.values())) > 1,
        }
    )


def _write_base(export: Export, folder: Path, location: str) -> str:
    """LeRobot builds the network from a base model in NVIDIA's layout. For unpublished sizes, one is written."""
    family: Groot = export.model
    config, published = family.config, backbone.PUBLISHED
    ours = (dataclasses.replace(config.head, dropout=published.head.dropout), config.language, config.action_horizon)
    has_published_sizes = ours == (published.head, published.language, published.action_horizon)
    if location == backbone.COSMOS and has_published_sizes and not family.reshaped_tensors:
        return BASE
    (folder / _OWN_BASE).mkdir()
    values = network_config(family, GrootN17Layout.model_type) | backbone_keys(location, config)
    write_json(folder / _OWN_BASE / "config.json", values)
    # LeRobot wants a file of weights here, and then replaces all of them with the policy's.
    export.save_tensors(folder / _OWN_BASE / "model.safetensors", {_SMALL_TENSOR: export.tensors[_SMALL_TENSOR]})
    return str(export.destination / _OWN_BASE)


def _view_options(config: GrootN17Config, location: str) -> dict[str, Any]:
    return {
        "model_name": location,
        "image_crop_size": None,
        "image_target_size": [config.image_edge] * 2,
        "shortest_image_edge": config.image_edge,
        "crop_fraction": config.crop_fraction,
        "use_albumentations": not config.stretch_to_square,
        "letter_box_transform": config.pad_to_square,
        "device": "cpu",
    }


def _pack_statistics(described: Described, scaling: str) -> dict[str, np.ndarray]:
    """The pack step's file. Its `min` and `max` are the range that is scaled by, even if they are percentiles."""
    sources = dict(zip(("min", "max", "mean", "std"), (*READS[scaling], "mean", "std"), strict=True))
    return {
        f"{feature}.{name}": np.concatenate([group[source] for group in described.statistics[kind].values()], dtype="f")
        for kind, feature in (("state", STATE), ("action", ACTION))
        for name, source in sources.items()
    }
