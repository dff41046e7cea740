"""The network's part of NVIDIA's `config.json`."""

from typing import Any

from paddle_embodied.core.chunking import RampedChunking
from paddle_embodied.layouts.keys import Fields, Fixed, Key, Table, checked, read_keys, write_keys
from paddle_embodied.models._groot.batches import TIME_BUCKETS
from paddle_embodied.models._groot.config import PUBLISHED_SLOTS
from paddle_embodied.models._groot.family import Groot

_NO_POSITIONS = Key("positional_embeddings", "positions", "sinusoidal", checked(lambda kind: kind is None, "null"))
_KEYS = (
    Key("hidden_size", "head.hidden", 1024),
    Key("max_num_embodiments", "head.slots", PUBLISHED_SLOTS),
    Key("max_seq_len", "head.positions", 1024),
    Key("num_inference_timesteps", "inference_steps", 4),
    Fixed("add_pos_embed", True),
    Fixed("use_vlln", True),
    Fixed("use_alternate_vl_dit", True),
    Fixed("use_future_tokens", False),
    Fixed("state_history_length", 1),
    Fixed("attend_text_every_n_blocks", 2),
    Fixed("num_timestep_buckets", TIME_BUCKETS),
    # Training.
    "tune_llm tune_visual tune_top_llm_layers tune_projector tune_diffusion_model tune_vlln tune_linear attn_dropout",
    "state_dropout_prob state_additive_noise_scale state_gaussian_noise_std noise_beta_alpha noise_beta_beta noise_s",
    "random_history_crop",
    # Number types, kernels and batching.
    "load_bf16 backbone_trainable_params_fp32 use_flash_attention attn_implementation model_revision model_type",
    "model_dtype eagle_collator gemma_collator collator_overwrite_image_inputs backbone_model_type",
    # Copies of the processor's settings. The processor reads only its own file.
    "image_crop_size image_target_size shortest_image_edge crop_fraction random_rotation_angle color_jitter_params",
    "use_albumentations use_albumentations_transforms extra_augmentation_config formalize_language use_percentiles",
    "apply_sincos_state_encoding use_relative_action use_mean_std exclude_state letter_box_transform",
    "reproject_vision use_vl_self_attention",  # NVIDIA's code accepts these and does nothing with them
    "backbone_embedding_dim input_embedding_dim",  # they must equal other widths, and loading checks every shape
)


def read_network(config: Fields, sizes: Table, layers: int) -> dict[str, Any]:
    """`sizes` and the head's `layers` have the defaults of this version's code."""
    model = read_keys(config, (*_KEYS, *sizes))
    head = model["head"] = {"layers": layers, "heads": 32, "head_size": 48, "context_layers": 0} | model["head"]
    if stored := config.take("diffusion_model_cfg", None):
        blocks = Fields(stored, f"`diffusion_model_cfg` in {config.where}")
        blocks.expect("norm_type", "ada_norm")
        if blocks.take("interleave_self_attention", False) is not True:
            raise blocks.refusal("interleave_self_attention", False, "every second block attends to the actions")
        head["layers"], head["heads"], head["head_size"] = _read_blocks(blocks)
    if (stored := config.take_as("vl_self_attention_cfg", dict, {})).get("num_layers"):
        blocks = Fields(stored, f"`vl_self_attention_cfg` in {config.where}")
        head["context_layers"], head["context_heads"], _ = _read_blocks(blocks)
    return model | read_ramp(config)


def size_keys(language_layers: int, horizon: int, width: int) -> Table:
    return (
        Key("select_layer", "language.layers", language_layers),
        Key("action_horizon", "action_horizon", horizon),
        Key("max_state_dim", "max_state_dim", width),
        Key("max_action_dim", "max_action_dim", width),
    )


def read_ramp(config: Fields) -> dict[str, Any]:
    """Our settings for real-time chunking, if the file has its own."""
    rate = config.take("rtc_ramp_rate", None)
    return {} if rate is None else {"rtc": {"ramp_rate": rate}}


def ramp_keys(chunking: RampedChunking) -> dict[str, float]:
    """The way back. Upstream has our default."""
    return {} if chunking.ramp_rate == RampedChunking.ramp_rate else {"rtc_ramp_rate": chunking.ramp_rate}


def _read_blocks(blocks: Fields) -> tuple[int, int, int]:
    read_keys(blocks, (_NO_POSITIONS, "dropout final_dropout output_dim"))
    sizes = blocks.take("num_layers"), blocks.take("num_attention_heads"), blocks.take("attention_head_dim")
    blocks.finish()
    return sizes


def network_config(family: Groot, model_type: str) -> dict[str, Any]:
    config, head = family.config, family.config.head

    def blocks(layers: int, heads: int, width: int) -> dict[str, Any]:
        sizes = {"num_layers": layers, "num_attention_heads": heads, "attention_head_dim": width // heads}
        return sizes | {"dropout": head.dropout, "final_dropout": True, "positional_embeddings": None}

    transformer = {"norm_type": "ada_norm", "interleave_self_attention": True, "output_dim": head.hidden}
    values = write_keys(config, _KEYS) | {
        "model_type": model_type,
        "architectures": [model_type],
        "select_layer": config.language.layers,
        "backbone_embedding_dim": config.language.width,
        "input_embedding_dim": head.width,
        "max_state_dim": family.width("state"),
        "max_action_dim": family.width("action"),
        "action_horizon": config.action_horizon,
        "diffusion_model_cfg": blocks(head.layers, head.heads, head.width) | transformer,
        "state_dropout_prob": config.state_token_dropout,  # N1.6 has a mask token if this is above 0
        "tune_top_llm_layers": config.tune_top_llm_layers,
    }
    if head.context_layers:
        values["vl_self_attention_cfg"] = blocks(head.context_layers, head.context_heads, config.language.width)
    return values | ramp_keys(config.rtc)
