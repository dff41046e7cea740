"""LeRobot's `cosmos3_nano` policy. Its one file of weights also holds the VAE."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.files import read_text
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Export, cannot_express, unscaled
from paddle_embodied.core.weights import LazyTensor
from paddle_embodied.layouts.keys import Always, Fields, Fixed, Key, Section, read_keys, says, section, write_keys
from paddle_embodied.layouts.lerobot.layout import LeRobotLayout
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.steps import LAYOUT, NORMALIZE, RENAME, TO_BATCH, TO_DEVICE, UNNORMALIZE, Step
from paddle_embodied.layouts.lerobot.writing import NewPolicy, write_tokenizer
from paddle_embodied.layouts.transformers import finish_config
from paddle_embodied.layouts.wan import vae_config, vae_size
from paddle_embodied.models.cosmos3.config import LEROBOT_VAE_PREFIX
from paddle_embodied.models.cosmos3.layouts.diffusers import TEXT_KEYS, read_language, rope_keys
from paddle_embodied.models.cosmos3.packing import BASE_FPS, PATCH, TEXT_GAP, TIME_WIDTH
from paddle_embodied.models.cosmos3.processing import END_OF_TURN, Framing, joined_size
from paddle_embodied.nn.flow import TRAIN_STEPS

_IDLE, _CANVAS = "cosmos3_idle_frame_processor", "cosmos3_video_canvas_processor"
_PROMPT, _TOKENIZE = "cosmos3_prompt_processor", "cosmos3_tokenizer_processor"
_VIEWS = "The left half shows the third-person view; the right half shows the wrist-mounted camera."
_MAX_CAMERAS = 3
_BACKBONE = "model.network.mot_backbone."
# It prints what `captions.prompt` does, up to the end of turn that LeRobot adds.
_CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% for part in turn.content %}{{ part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# LeRobot builds a vision tower that a policy never runs, and we have none. It gets a tiny one, filled with zeros.
_TOWER_WIDTH = 8
_TOWER = {
    "depth": 1,
    "hidden_size": _TOWER_WIDTH,
    "intermediate_size": _TOWER_WIDTH,
    "num_heads": 1,
    "patch_size": 2,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [],
}


class Cosmos3Layout(LeRobotLayout):
    policy_type = "cosmos3_nano"
    usual_modes = dict.fromkeys(["ACTION"], "QUANTILES")
    before = (RENAME, TO_BATCH, TO_DEVICE, _IDLE, NORMALIZE, _CANVAS, _PROMPT, _TOKENIZE, TO_DEVICE)
    after = (UNNORMALIZE, TO_DEVICE)
    is_sharded = True
    table = (
        Key("chunk_size", "action_horizon", 16),
        Key("n_action_steps", "replan_steps", 16),
        Key("max_action_dim", "max_action_dim", 64),
        Key("num_embodiment_domains", "domains", 32),
        Key("domain_id", "slot", 5),
        Key("use_state", "use_state", False),
        Key("view_size", "view_size", None),
        Key("view_description", "view_description", _VIEWS),
        Key("num_inference_steps", "inference_steps", 30),
        Key("sampling_shift", "sampling_shift", 5.0),
        Key("guidance_scale", "guidance_scale", 1.0),
        Key("guidance_interval", "guidance_interval", None),
        Always("caption_style", "json"),
        Always("relative_action_dims", ()),
        Fixed("latent_patch_size", PATCH),
        Fixed("timestep_scale", 0.001),
        Fixed("timestep_embedding_dim", TIME_WIDTH),
        Fixed("num_train_timesteps", TRAIN_STEPS),
        Fixed("base_fps", BASE_FPS),
        Fixed("temporal_modality_margin", TEXT_GAP),
        Fixed("video_temporal_causal", False),
        Fixed("sampler", "unipc"),
        Fixed("mode", "wam"),
        "train_gen_stream_only freeze_vision_encoder cfg_dropout_rate idle_state action_feature_names",
        "video_time_distribution training_shift video_loss_weight action_loss_weight independent_action_schedule",
        "action_time_distribution action_training_shift attn_implementation save_predicted_video",
    )

    def recognises(self, folder: Folder) -> bool:
        require(says(folder, "type") != "cosmos3_edge", f"{folder} is Cosmos3-Edge. Only Cosmos3-Nano is supported.")
        return super().recognises(folder)

    def complete(self, saved: SavedPolicy) -> None:
        config, folder, vae = saved.config, saved.folder, vae_size(section(saved.config, "vae"))
        saved.model |= _read_backbone(config) | {
            "canvases": (),
            "pixel_rounding": "down",
            "max_view_side": None,
            "action_offset": 0,
            "restart_action_layers": not config.take("load_action_modules", True),
            "vae": dataclasses.asdict(vae),
            "vae_weights": saved.base.location("model.safetensors" if saved.base.has("model.safetensors") else ""),
        }
        require(
            len(saved.robot.cameras) >= len(saved.cameras),
            f"robot.cameras must name all {len(saved.cameras)} cameras, since each has its place in the picture.",
        )
        if fps := config.take("fps", None) or saved.request.robot.fps:
            saved.change_robot(fps=fps)
        else:
            saved.missing["robot.fps"] = "the frame rate of the policy's training data"
        # Where a step repeats a key of the config, LeRobot uses the config's.
        if _IDLE in saved.steps:  # it counts only in training
            saved.steps[_IDLE].config.ignore("action_feature_names", "fps", "use_state", "idle_state", "min_streak")
            saved.steps[_IDLE].config.ignore(
                *(f"{part}_threshold" for part in ("translation", "rotation", "gripper", "joint"))
            )
        strides = Fixed("temporal_compression", TIME_STRIDE), Fixed("spatial_compression", vae.stride)
        read_keys(saved.required(_CANVAS), (*strides, "camera_keys view_size fps chunk_size"))
        saved.required(_PROMPT).ignore("view_description", "fps", "chunk_size", "use_state")
        saved.required(_TOKENIZE).ignore("cfg_dropout_rate")
        saved.read_tokenizer(saved.required(_TOKENIZE), config.take("tokenizer_name", None))
        _check_chat_format(folder)
        saved.read_scaling()

    def write_extras(self, new: NewPolicy) -> None:
        config, robot = new.config, new.robot
        _check(new)
        _write_tokenizer(new.family.tokenizer, new.folder / "tokenizer")
        timing = {"fps": robot.fps, "chunk_size": config.action_horizon}
        view = {"view_size": list(Framing.of(robot, config).view)}
        use_state = config.use_state and new.has_state
        caption = {"view_description": config.view_description, "use_state": use_state}
        text = write_keys(config, (*TEXT_KEYS, Section("rope_parameters", rope_keys())), LAYOUT)
        tower = _TOWER | {"out_hidden_size": config.language.width}
        backbone = {"model_type": "qwen3_vl", "text_config": text, "vision_config": tower}
        new.keys |= {"mot_backbone": backbone, "vae": vae_config(config.vae)} | view | timing | caption
        strides = {"temporal_compression": TIME_STRIDE, "spatial_compression": config.vae.stride}
        new.steps |= {
            _IDLE: Step({"action_feature_names": None, "fps": robot.fps, "use_state": use_state}),
            _CANVAS: Step({"camera_keys": list(new.cameras)} | view | strides | timing),
            _PROMPT: Step(caption | timing),
            _TOKENIZE: Step(artifacts={"tokenizer_name": "tokenizer"}),
        }
        _write_scaling(new)
        new.tensors = _tensors(new.export)


def _read_backbone(config: Fields) -> dict[str, Any]:
    backbone = section(config, "mot_backbone")
    backbone.expect("model_type", "qwen3_vl")
    # A policy's prompt holds no images, so the vision tower never runs.
    backbone.ignore("vision_config", "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    text = section(backbone, "text_config")
    settings = read_language(text, "rope_parameters")
    finish_config(text)
    finish_config(backbone)
    return settings


def _check_chat_format(folder: Folder) -> None:
    """We write Qwen3-VL's turns ourselves. A chat template is a program, so the folder's is only searched."""
    template = "tokenizer/chat_template.jinja"
    if folder.has(template):
        require(
            END_OF_TURN in read_text(folder.path(template)),
            f"{folder.location(template)} does not write Qwen3-VL's turns, and only those are supported.",
        )


def _check(new: NewPolicy) -> None:
    config, robot, cameras = new.config, new.robot, len(new.robot.cameras)
    ours, theirs = Framing.of(robot, config), Framing.of(robot, dataclasses.replace(config, canvases=()))
    is_uneven = config.use_state and robot.state_dim not in (0, robot.action_dim)
    new.refuse(
        {
            f"{cameras} cameras, since LeRobot joins at most {_MAX_CAMERAS}": cameras > _MAX_CAMERAS,
            f"the black place of the dropped camera {brief(robot.dropped_cameras)}": robot.dropped_cameras,
            f"model.use_state with a state of width {robot.state_dim} and an action of {robot.action_dim}": is_uneven,
            f"the canvas {ours.canvas}, since LeRobot would use {theirs.canvas}, as model.canvases=[] does": ours.canvas
            != theirs.canvas,
        }
    )
    is_resampled = (
        cameras > 2 or set(robot.cameras.values()) != {ours.view} or ours.content != joined_size(ours.view, cameras)
    )
    if is_resampled and config.pixel_rounding != "down":
        logging.getLogger(__name__).warning(
            "LeRobot's pictures will differ from this policy's by up to one grey level: see model.pixel_rounding."
        )


def _write_scaling(new: NewPolicy) -> None:
    """LeRobot has no step for 1 - x. Its normaliser computes the same from statistics that are mirrored."""
    scaling, flipped = new.config.scaling, new.config.flipped_dims
    if flipped and scaling == "identity":
        scales = {kind: {"mean_std": own.scale("identity")} for kind, own in new.summaries.items()}
        new.summaries = {
            kind: dataclasses.replace(own, scales=scales[kind]) for kind, own in unscaled(new.robot).items()
        }
        scaling = "mean_std"
    new.write_scaling(scaling)
    for name in (NORMALIZE, UNNORMALIZE):
        step: Any = new.steps[name]
        mirrored = {
            key: np.where(
                np.isin(np.arange(len(values)), flipped), -values if key.endswith(".std") else 1 - values, values
            )
            for key, values in step.state.items()
        }
        new.steps[name] = Step(step.config, mirrored)


def _write_tokenizer(tokenizer: Any, folder: Path) -> None:
    marks = {mark: tokenizer.encode(mark, special_tokens=False) for mark in (END_OF_TURN, "<|vision_start|>")}
    end_of_turn = marks[END_OF_TURN][0]
    write_tokenizer(folder, tokenizer, eos_token=end_of_turn, pad_token=end_of_turn)
    for mark, ids in marks.items():
        if len(ids) != 1:
            raise cannot_express(LAYOUT, f"a tokenizer that lacks the token {mark}")
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)


def _tensors(export: Export) -> dict[str, LazyTensor]:
    import paddle

    model = export.model
    with paddle.LazyGuard():
        mapping = model.weight_map(model.build_policy())
    # The weight map lists diffusers' name first, and LeRobot's second.
    tensors = {item.names[1]: export.tensors[item.names[0]] for item in mapping.tensors.values()}
    tensors[f"{_BACKBONE}model.language_model.norm.weight"] = export.tensors["norm.weight"]
    tensors[f"{_BACKBONE}lm_head.weight"] = export.tensors["lm_head.weight"]
    for name, shape in _tower_shapes(model.config.language.width).items():
        tensors[f"{_BACKBONE}model.visual.{name}"] = LazyTensor.of(np.zeros(shape, np.float32))
    return tensors | {LEROBOT_VAE_PREFIX + name: tensor for name, tensor in export.encoder_tensors("vae").items()}


def _tower_shapes(text_width: int) -> dict[str, tuple[int, ...]]:
    width, merged = _TOWER_WIDTH, 4 * _TOWER_WIDTH
    weights = {
        "patch_embed.proj": (width, 3, 2, 2, 2),
        "blocks.0.norm1": (width,),
        "blocks.0.attn.qkv": (3 * width, width),
        "blocks.0.attn.proj": (width, width),
        "blocks.0.norm2": (width,),
        "blocks.0.mlp.linear_fc1": (width, width),
        "blocks.0.mlp.linear_fc2": (width, width),
        "merger.norm": (width,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (text_width, merged),
    }
    shapes: dict[str, tuple[int, ...]] = {"pos_embed.weight": (4, width)}
    for layer, shape in weights.items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    return shapes
