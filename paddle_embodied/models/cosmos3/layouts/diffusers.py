"""NVIDIA's own repositories, such as nvidia/Cosmos3-Nano. Each is a diffusers pipeline, and says nothing of a robot.

The `config.json` and the index at the root describe the same tensors to language-model servers, and are not read.
"""

import dataclasses
from typing import Any

from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Layout, Origin, Published, Request, unscaled
from paddle_embodied.core.sample import UNNAMED, Robot
from paddle_embodied.layouts.keys import Always, Fields, Fixed, Key, Section, Table, read_keys, says
from paddle_embodied.layouts.lerobot.normalizer import StoredScaling, from_stats_file, to_summaries
from paddle_embodied.layouts.transformers import finish_config
from paddle_embodied.layouts.wan import vae_size
from paddle_embodied.models.cosmos3.packing import BASE_FPS, PATCH, TEXT_GAP

TEXT_KEYS = (
    Key("num_hidden_layers", "language.layers", 36),
    Key("hidden_size", "language.width", 4096),
    Key("num_attention_heads", "language.heads", 32),
    Key("num_key_value_heads", "language.key_heads", 8),
    Key("head_dim", "language.head_size", 128),
    Key("intermediate_size", "language.mlp", 12288),
    Key("rms_norm_eps", "language.epsilon", 1e-6),
    Key("vocab_size", "vocab_size", 151_936),
    Always("language.qk_norm", True),
    Fixed("model_type", "qwen3_vl_text"),
    Fixed("hidden_act", "silu"),
    Fixed("attention_bias", False),
    Fixed("joint_attn_implementation", "two_way"),
    "attention_dropout max_position_embeddings",
)


def rope_keys(base: float = 5e6) -> Table:
    return (
        Fixed("rope_type", "default", written=True),
        Key("rope_theta", "language.rope_base", base),
        Key("mrope_section", "language.rope_sections", (24, 20, 20)),
        Fixed("mrope_interleaved", True, written=True),
    )


def read_language(text: Fields, rope_key: str) -> dict[str, Any]:
    """The rotary settings are nested under `rope_key`, but their base may stand beside it."""
    rope = Section(rope_key, rope_keys(text.take("rope_theta", 5e6)), is_optional=True)
    return read_keys(text, (*TEXT_KEYS, rope))


_TRANSFORMER, _VAE, _SCHEDULER = "transformer/config.json", "vae/config.json", "scheduler/scheduler_config.json"
_TRANSFORMER_KEYS = (
    Key("num_embodiment_domains", "domains", 32),
    Fixed("latent_patch_size", PATCH),
    Fixed("base_fps", BASE_FPS),
    Fixed("enable_fps_modulation", True),
    Fixed("position_embedding_type", "unified_3d_mrope"),
    Fixed("unified_3d_mrope_reset_spatial_ids", True),
    Fixed("unified_3d_mrope_temporal_modality_margin", TEXT_GAP),
    Fixed("timestep_scale", 0.001),
    Fixed("qk_norm_for_text", True),
    Fixed("qk_norm_for_diffusion", True),
    Fixed("use_und_k_norm_for_gen", False),
    Fixed("use_moe", True),
    Fixed("video_temporal_causal", False),
    "_class_name _diffusers_version freeze_und action_gen max_action_dim",
    "qk_norm latent_channel patch_latent_dim rope_axes_dim",  # other keys and the VAE say the same
    "sound_gen sound_dim sound_latent_fps temporal_compression_factor_sound",
)
_ROBOT_SETTINGS = {
    "cameras": "the cameras' names, in the order that the policy was trained with",
    "state_dim": "the width of the state, or 0 if the policy reads none",
    "action_dim": "the width of the action",
    "fps": "the frame rate of its training data",
}
_RECIPE_SETTINGS = {
    "view_size": "the height and width of each view",
    "view_description": "the caption's sentence that says where each camera is",
    "caption_style": "json or sentences",
    "action_horizon": "the actions in a chunk",
    "domain_id": "the robot's domain, such as 8 for DROID",
    "flipped_dims": "the dimensions that the model sees as 1 - x, such as [7] for DROID, or []",
    "scaling": "identity, or q99 with robot.statistics",
}


class DiffusersLayout(Layout):
    name = "diffusers"

    def recognises(self, folder: Folder) -> bool:
        return says(folder, "_class_name", _TRANSFORMER) == "Cosmos3OmniTransformer"

    def read(self, folder: Folder, request: Request) -> Origin:
        _check_scheduler(folder)
        model = _read_transformer(folder)
        if folder.has(_VAE):
            size = vae_size(Fields.of(folder, _VAE))
            model |= {"vae": dataclasses.asdict(size), "vae_weights": folder.location("vae")}
        has_tokenizer = folder.has("text_tokenizer/tokenizer.json")
        base = Published(model, "transformer", folder.location("text_tokenizer") if has_tokenizer else None)
        return _with_users_robot(base, request)


def _read_transformer(folder: Folder) -> dict[str, Any]:
    config = Fields.of(folder, _TRANSFORMER)
    model = read_language(config, "rope_scaling") | read_keys(config, _TRANSFORMER_KEYS)
    if action_width := config.take("action_dim", None):  # a model for video alone has none
        model["max_action_dim"] = action_width
    finish_config(config)
    return model


def _check_scheduler(folder: Folder) -> None:
    """Its other keys are for generating video. NVIDIA's policies bring their own noise levels."""
    if folder.has(_SCHEDULER):
        scheduler = Fields.of(folder, _SCHEDULER)
        scheduler.expect("_class_name", "UniPCMultistepScheduler")  # the distilled models have another


def _with_users_robot(base: Origin, request: Request) -> Origin:
    """To be served, a policy needs its robot and its recipe from the user. Training takes them from its own config."""
    given = request.robot
    missing = {f"robot.{key}": meaning for key, meaning in _ROBOT_SETTINGS.items() if getattr(given, key) is None}
    if given.cameras is not None:
        missing |= {f"model.{key}": meaning for key, meaning in _RECIPE_SETTINGS.items() if key not in request.model}
    if request.model.get("scaling") != "identity" and not given.statistics:
        missing["robot.statistics"] = "the meta/stats.json of its LeRobot dataset, unless model.scaling=identity"
    if missing:
        return dataclasses.replace(base, missing=missing)
    cameras = dict.fromkeys(given.cameras or (), (480, 640))  # only an example: `view_size` decides
    widths = (given.state_dim or 0, given.action_dim or 0)
    robot = Robot(UNNAMED, cameras, *widths, given.fps, takes_any_size=True)
    summaries = unscaled(robot)
    if given.statistics:
        scalings = from_stats_file(given.statistics, dict.fromkeys(summaries, StoredScaling("QUANTILES")))
        summaries = to_summaries(scalings, "q99", robot, given.statistics)
    model = {**base.model, "canvases": (), "pixel_rounding": "down"}
    return base.replace(model=model, robots=[robot], statistics={UNNAMED: summaries})
