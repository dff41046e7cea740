"""Reads the sizes of the network and of its frozen encoders from `config.json` and from the tensors' shapes."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from paddle_embodied.backbones.clip_inputs import ClipSize
from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE, WAN21_VAE, WanVaeSize
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.hub import Folder, inside
from paddle_embodied.layouts.keys import COUNT, Fields, Fixed, Key, read_keys, section
from paddle_embodied.models.dreamzero.config import ENCODER_PREFIXES, MASK_CHANNELS

CONFIG = "config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PACKAGE = "groot.vla.model.dreamzero"
_VAE_VERSIONS = {
    f"{_PACKAGE}.modules.wan_video_vae.WanVideoVAE": "2.1",
    f"{_PACKAGE}.modules.wan_video_vae.WanVideoVAE38": "2.2",
}
_WAN21, _WAN22 = "Wan-AI/Wan2.1-I2V-14B-480P", "Wan-AI/Wan2.2-TI2V-5B"

# Constants of the authors' sampler.
_SAMPLING = {"inference_steps": 16, "reused_steps": (3, 4, 5, 7, 8, 9, 11, 12), "guidance": 5.0, "shift": 5.0}
_HEAD = (
    Key("action_horizon", "action_horizon", conversion=COUNT),
    Key("num_frame_per_block", "block_frames", 1, COUNT),
    "decouple_video_action_noise video_noise_beta_alpha video_noise_beta_beta use_high_noise_emphasis noise_s",
    "high_noise_beta_alpha noise_beta_alpha noise_beta_beta num_timestep_buckets lora_rank lora_alpha",
    "lora_target_modules init_lora_weights defer_lora_injection tune_projector tune_diffusion_model",
    "use_gradient_checkpointing skip_component_loading",
    "train_architecture",  # adapters are found by their tensors' names
    # The authors' action head stores these and computes nothing from them.
    "action_dim max_action_dim max_state_dim hidden_size max_seq_len max_num_embodiments action_loss_embodiment_ids",
    "add_pos_embed input_embedding_dim backbone_embedding_dim model_dtype backbone_features_projector_cfg qformer_cfg",
    "vl_self_attention_cfg use_vlln expand_batch repa_layer repa_coeff detection_coeff freeze_decode_layer",
    "load_pretrained_det_decode_layer_path tile_size_height tile_size_width tile_stride_height tile_stride_width",
    "num_inference_timesteps",
)
_TRANSFORMER = (
    Key("num_layers", "dit.layers", 32),
    Key("dim", "dit.width", 2048, COUNT),
    Key("num_heads", "dit.heads", 16, COUNT),
    Key("ffn_dim", "dit.mlp", 8192),
    Key("out_dim", "dit.out_channels", 16, COUNT),
    Key("text_dim", "dit.text_width", 4096),
    Key("freq_dim", "dit.time_width", 256),
    Key("text_len", "max_text_tokens", 512),
    Key("hidden_size", "hidden_width", 1024),
    Key("action_dim", "max_action_dim", 32),
    Key("max_state_dim", "max_state_dim", 64),
    Key("max_chunk_size", "max_blocks", conversion=COUNT),
    Fixed("model_type", "i2v", "ti2v"),
    Fixed("patch_size", [1, 2, 2]),
    Fixed("eps", 1e-6),
    Fixed("qk_norm", True),
    Fixed("cross_attn_norm", True),
    Fixed("sink_size", 0),
    Fixed("num_state_per_block", 1),
    "diffusion_model_pretrained_path num_registers max_num_embodiments",
)
_TEXT = (
    Key("num_layers", "layers", 24),
    Key("dim", "width", 4096),
    Key("num_heads", "heads", 64, COUNT),
    Key("dim_ffn", "mlp", 10240),
    Key("vocab", "vocab_size", 256_384),
    Fixed("num_buckets", 32),
    Fixed("shared_pos", False),
    "text_encoder_pretrained_path dropout",
)

Shapes = Mapping[str, tuple[int, ...]]


def _section(parent: Fields, key: str, target: str | None = None) -> Fields:
    """Hydra would build the class that `_target_` names. Here that name is only compared."""
    inner = section(parent, key)
    inner.ignore("_convert_", "_recursive_")
    if target:
        inner.expect("_target_", f"{_PACKAGE}.{target}")
    return inner


def model_settings(folder: Folder) -> dict[str, Any]:
    """The keys of our `model:` section that do not depend on the robot."""
    root = Fields.of(folder, CONFIG)
    root.ignore("architectures", "model_type", "transformers_version", "resume_path", "_name_or_path", "hidden_size")
    root.ignore("dtype", "torch_dtype", "model_dtype", "compute_dtype", "action_dim", "action_horizon")
    backbone = _section(root, "backbone_cfg", "backbone.identity.IdentityBackbone")
    wrapper = _section(root, "action_head_cfg", "action_head.wan_flow_matching_action_tf.WANPolicyHead")
    head = _section(wrapper, "config", "action_head.wan_flow_matching_action_tf.WANPolicyHeadConfig")
    if head.take("tiled", True):
        raise head.refusal("tiled", True, "the VAE encodes whole frames here")
    final_noise = head.take("video_inference_final_noise", 0.8)
    settings: dict[str, Any] = _SAMPLING | _transformer(head) | _encoders(head, folder)
    settings["video_final_noise"] = final_noise if head.take("decouple_inference_noise", False) else 0.0
    settings["dit"]["image_width"] = settings["clip"]["width"]
    for fields in (root, backbone, wrapper, head):
        fields.finish()
    return settings


def _transformer(head: Fields) -> dict[str, Any]:
    """The defaults are those of the authors' class."""
    dit = _section(head, "diffusion_model_cfg", "modules.wan_video_dit_action_casual_chunk.CausalWanModel")
    settings = read_keys(head, _HEAD) | read_keys(dit, _TRANSFORMER)
    size, channels = settings["dit"], settings["dit"]["out_channels"]
    size["head_size"] = size["width"] // size["heads"]
    size["in_channels"] = 2 * channels + MASK_CHANNELS if dit.take("concat_first_frame_latent", True) else channels
    dit.expect("in_dim", size["in_channels"])
    dit.expect("num_action_per_block", settings["action_horizon"])
    dit.expect("num_frame_per_block", settings["block_frames"])
    head.expect("num_frames", 1 + settings["max_blocks"] * settings["block_frames"] * TIME_STRIDE)
    settings["video_size"] = _video_size(head, dit.take("frame_seqlen", 220))
    dit.finish()
    return settings


def _video_size(head: Fields, frame_tokens: int) -> tuple[int, int] | None:
    height, width = head.take("target_video_height", None), head.take("target_video_width", None)
    if height is not None and width is not None:
        return height, width
    return (176, 320) if frame_tokens in (50, 55) else None  # the authors' rule for early 5B checkpoints


def _encoders(head: Fields, folder: Folder) -> dict[str, Any]:
    text = _section(head, "text_encoder_cfg", "modules.wan_video_text_encoder.WanTextEncoder")
    clip = _section(head, "image_encoder_cfg", "modules.wan_video_image_encoder.WanImageEncoder")
    vae = _section(head, "vae_cfg")
    clip.ignore("image_encoder_pretrained_path")
    vae.ignore("vae_pretrained_path", "z_dim", "dim")  # the tensors' shapes give the sizes
    target = str(vae.take("_target_"))
    if target not in _VAE_VERSIONS:
        raise vae.refusal("_target_", target, "only Wan's two autoencoders are")
    version, text_size = _VAE_VERSIONS[target], read_keys(text, _TEXT)
    text_size["head_size"] = text.take_as("dim_attn", int, 4096) // text_size["heads"]
    for fields in (text, clip, vae):
        fields.finish()
    shapes = _tensor_shapes(folder)
    own = {name: _under(prefix, shapes) for name, prefix in ENCODER_PREFIXES.items()}
    try:
        settings: dict[str, Any] = {
            "text": text_size,
            "clip": _clip_size(own["clip"]),
            "vae": _vae_size(own["vae"], version),
        }
    except KeyError as error:
        raise UserError(f"{folder} lacks the encoders' tensor {error}. Is the download complete?") from None
    # Like the authors, we take an encoder that the checkpoint lacks from Wan's own files.
    wans_files = {
        "vae": f"{_WAN21}/Wan2.1_VAE.pth" if version == "2.1" else f"{_WAN22}/Wan2.2_VAE.pth",
        "text": f"{_WAN21}/models_t5_umt5-xxl-enc-bf16.pth",
        "clip": f"{_WAN21}/models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth",
    }
    source = folder.location("" if folder.has(_INDEX) else _WEIGHTS)
    return settings | {f"{name}_weights": source if own[name] else wans_files[name] for name in own}


def _tensor_shapes(folder: Folder) -> Shapes:
    """From the files' headers. It refuses adapters, so that nothing large is fetched for them."""
    files = [_WEIGHTS]
    if folder.has(_INDEX):
        index = Fields.of(folder, _INDEX).take("weight_map")
        require(isinstance(index, dict), f"{folder.location(_INDEX)} has no `weight_map`. Download it again.")
        files = sorted({inside(folder, file) for file in index.values()})
    shapes = {name: shape for file in files for name, shape in folder.tensor_shapes(file).items()}
    require(
        not any(".lora_A." in name for name in shapes),
        f"{folder} holds LoRA adapters that are not merged into a base, as `save_lora_only=true` writes them. In the "
        "authors' code, load them onto the checkpoint that they were trained from, call `merge_and_unload()` on "
        "`action_head.model`, and save the whole model.",
    )
    return shapes


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}


def _count(pattern: str, shapes: Shapes) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in shapes)


def _clip_size(shapes: Shapes) -> dict[str, int]:
    if not shapes:
        return dataclasses.asdict(ClipSize())
    width, _, patch, _ = shapes["visual.patch_embedding.weight"]
    return {
        "layers": _count(r"visual\.transformer\.\d+\.norm1\.weight", shapes),
        "width": width,
        "heads": ClipSize().heads,  # a constant of the authors' code
        "mlp": shapes["visual.transformer.0.mlp.0.weight"][0],
        "patch": patch,
        "image_size": patch * math.isqrt(shapes["visual.pos_embedding"][1] - 1),
    }


def _vae_size(shapes: Shapes, version: str) -> dict[str, Any]:
    if not shapes:
        return dataclasses.asdict(WAN21_VAE if version == "2.1" else WanVaeSize())
    stages = 4
    return {
        "version": version,
        "channels": shapes["conv2.weight"][0],
        "width": shapes["encoder.conv1.weight"][0],
        "decoder_width": shapes["decoder.head.2.weight"][1],
        "blocks": _count(r"encoder\.downsamples\..*\.residual\.2\.weight", shapes) // stages,
    }
