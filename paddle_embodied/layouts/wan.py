"""Wan's frozen encoders as diffusers and transformers store them: `vae/`, `text_encoder/` and `tokenizer/`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.backbones.umt5_inputs import BUCKETS, FARTHEST, Umt5Size
from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE, WAN21_VAE, WanVaeSize
from paddle_embodied.core.files import write_json
from paddle_embodied.core.hub import Folder, HubName, is_hub_name, open_folder
from paddle_embodied.core.layouts import Export, Request
from paddle_embodied.core.settings import build
from paddle_embodied.layouts.keys import Fields, Key, read_keys, write_keys
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.transformers import finish_config

SUBFOLDERS = {"vae": "vae", "text": "text_encoder"}  # by the encoder's name
UMT5_TOKENIZER = "google/umt5-xxl"
DIFFUSERS_BOOKKEEPING = ("_class_name", "_diffusers_version", "_name_or_path", "_use_default_values")

_VAE_KEYS = {"channels": "z_dim", "width": "base_dim", "decoder_width": "decoder_base_dim", "blocks": "num_res_blocks"}
_VAE_FIXED = {
    "dim_mult": [1, 2, 4, 4],
    "attn_scales": [],
    "temperal_downsample": [False, True, True],
    "scale_factor_temporal": TIME_STRIDE,
}
_TEXT_KEYS = (
    Key("num_layers", "layers", 8),
    Key("d_model", "width", 512),
    Key("num_heads", "heads", 6),
    Key("d_kv", "head_size", 64),
    Key("d_ff", "mlp", 1024),
    Key("vocab_size", "vocab_size", 250_112),
)
_TEXT_FIXED = {
    "model_type": "umt5",
    "relative_attention_num_buckets": BUCKETS,
    "relative_attention_max_distance": FARTHEST,
    "layer_norm_epsilon": 1e-6,
    "feed_forward_proj": "gated-gelu",
    "dense_act_fn": "gelu_new",
    "is_gated_act": True,
}


def vae_size(config: Fields) -> WanVaeSize:
    """From the config of diffusers' `AutoencoderKLWan`, whose defaults are Wan2.1's."""
    stored = {ours: config.take(theirs, None) for ours, theirs in _VAE_KEYS.items()}
    stored["decoder_width"] = stored["decoder_width"] or stored["width"]
    stored["version"] = "2.2" if config.take("is_residual", False) else "2.1"
    size = build(WanVaeSize, {key: value for key, value in stored.items() if value is not None}, "model.vae", WAN21_VAE)
    expected = vae_config(size)
    for key in (*_VAE_FIXED, "in_channels", "out_channels", "patch_size", "scale_factor_spatial"):
        config.expect(key, expected[key])
    for key in ("latents_mean", "latents_std"):
        values = config.take(key, expected[key])
        is_list = isinstance(values, list | tuple) and all(isinstance(value, int | float) for value in values)
        if not (is_list and len(values) == size.channels and np.allclose(values, expected[key], atol=1e-6)):
            raise config.refusal(key, values, f"latents are always scaled as Wan{size.version} scales them")
    config.ignore(*DIFFUSERS_BOOKKEEPING, "dropout", "clip_output")
    config.finish()
    return size


def vae_config(size: WanVaeSize) -> dict[str, Any]:
    """The arguments of `AutoencoderKLWan`."""
    mean, deviation = size.moments
    return {
        **{theirs: getattr(size, ours) for ours, theirs in _VAE_KEYS.items()},
        **_VAE_FIXED,
        "is_residual": size.version == "2.2",
        "in_channels": 3 * size.fold**2,
        "out_channels": 3 * size.fold**2,
        "patch_size": size.fold if size.fold > 1 else None,
        "scale_factor_spatial": size.stride,
        "latents_mean": [round(value, 6) for value in mean.tolist()],
        "latents_std": [round(value, 6) for value in deviation.tolist()],
    }


def text_size(config: Fields) -> Umt5Size:
    """From transformers' `UMT5Config`."""
    size = build(Umt5Size, read_keys(config, _TEXT_KEYS), "model.text")
    for key, value in _TEXT_FIXED.items():
        config.expect(key, value)
    config.ignore("num_decoder_layers", "dropout_rate", "classifier_dropout", "initializer_factor")
    config.ignore("output_past", "scalable_attention")  # the published config has these, and transformers reads neither
    finish_config(config)
    return size


def text_config(size: Umt5Size) -> dict[str, Any]:
    return {"architectures": ["UMT5EncoderModel"], **write_keys(size, _TEXT_KEYS), **_TEXT_FIXED}


def location_in(source: str, subfolder: str) -> str:
    """A sub-folder of a local folder, or of `owner/name[@revision]` on the hub."""
    name = HubName.parse(source) if is_hub_name(source) else None
    if name is None:
        return str(Path(source) / subfolder)
    return str(dataclasses.replace(name, path=f"{name.path}/{subfolder}".lstrip("/")))


def frozen_parts(saved: SavedPolicy, name: str, published: str) -> str:
    """The folder that a LeRobot policy names for its encoders. One of our exports names itself."""
    marker = f"{SUBFOLDERS['text']}/config.json"
    own = [folder.location() for folder in (saved.folder, saved.base) if folder.has(marker)]
    return own[0] if own else saved.find(name, marker, [published])


def encoder_settings(name: str, folder: Folder, request: Request, usual: str | None) -> dict[str, Any]:
    """The settings `NAME` and `NAME_weights` of the encoder "vae" or "text", for a policy in `folder`.

    The weights are those that the user names, else the folder's own, else those at the location `usual`. Their sizes
    come from the config.json beside them. The authors' .pth files have none, and the sizes then stay as they are.
    """
    subfolder, key = SUBFOLDERS[name], f"{name}_weights"
    own = folder.location(subfolder) if folder.has(f"{subfolder}/config.json") else None
    location = request.model.get(key, own or usual)
    if location in (None, "null", "None"):
        return {}
    location = str(location)
    source, file = open_folder(location, f"model.{key}")
    if file or not source.has("config.json"):
        return {key: location}
    config = Fields.of(source, "config.json")
    size = vae_size(config) if name == "vae" else text_size(config)
    return {name: dataclasses.asdict(size), key: location}


def tokenizer_location(folder: Folder, usual: str | None) -> str | None:
    return folder.location("tokenizer") if folder.has("tokenizer/tokenizer.json") else usual


def hub_repository(location: str | None, subfolder: str = "") -> str | None:
    """`owner/name`, if the location is that sub-folder of a repository on the hub, at its main revision."""
    name = HubName.parse(location) if location and is_hub_name(location) else None
    return name.repo if name and name.path == subfolder and name.revision is None else None


def write_encoder(name: str, export: Export, folder: Path) -> None:
    """Writes "vae" or "text" into its sub-folder, as `from_pretrained(folder, subfolder=...)` takes it."""
    size, subfolder = export.model.encoders[name].size, folder / SUBFOLDERS[name]
    config: Mapping[str, Any]
    if name == "vae":
        config, file = {"_class_name": "AutoencoderKLWan", **vae_config(size)}, "diffusion_pytorch_model.safetensors"
    else:
        config, file = text_config(size), "model.safetensors"
    subfolder.mkdir()
    write_json(subfolder / "config.json", config)
    export.save_tensors(subfolder / file, export.encoder_tensors(name), sharded=True)
