"""The sizes of X-VLA's network, which the authors' config and LeRobot's state under the same keys."""

import math
import numbers
from typing import Any

from paddle_embodied.backbones.sizes import FRAME_POSITIONS, GRID_POSITIONS
from paddle_embodied.layouts.keys import COUNT, Fields, Fixed, Key, Section, Table, read_keys, section, write_keys
from paddle_embodied.layouts.transformers import COMMON_KEYS, finish_config
from paddle_embodied.models.xvla.config import FIRST_UNPUBLISHED, XvlaConfig
from paddle_embodied.models.xvla.processing import BART_PADDING

# Some keys belong to Microsoft's form of DaViT's config, and some to transformers'. Null stands for the default.
_FIXED_VISION = {
    "in_channels": 3,
    "patch_size": [7, 3, 3, 3],
    "patch_stride": [4, 2, 2, 2],
    "patch_padding": [3, 1, 1, 1],
    "patch_prenorm": [False, True, True, True],
    "mlp_ratio": 4,
    "qkv_bias": True,
    "activation_function": "gelu",
    "max_temporal_embeddings": FRAME_POSITIONS,
    "max_position_embeddings": GRID_POSITIONS,
    "visual_temporal_embedding": {"type": "COSINE", "max_temporal_embeddings": FRAME_POSITIONS},
    "image_pos_embed": {"type": "learned_abs_2d", "max_pos_embeddings": GRID_POSITIONS},
    "image_feature_source": ["spatial_avg_pool", "temporal_avg_pool"],
}
_VISION: Table = (
    Key("depths", "depths", [1, 1, 9, 1]),
    Key("embed_dim", "widths", [128, 256, 512, 1024]),
    Key("num_heads", "heads", [4, 8, 16, 32]),
    Key("window_size", "window", 12),
    Fixed("model_type", "davit", "florence_vision", "florence2_vision", ""),
    *(Fixed(key, value, None) for key, value in _FIXED_VISION.items()),
    "drop_path_rate enable_checkpoint",
)
_LANGUAGE: Table = (
    Key("encoder_layers", "language.layers", 12),
    Key("d_model", "language.width", 1024),
    Key("encoder_attention_heads", "language.heads", 16),
    Key("encoder_ffn_dim", "language.mlp", 4096),
    Key("vocab_size", "language.vocab_size", 50265),
    Key("max_position_embeddings", "language.positions", 1024),
    Fixed("model_type", "florence2_language", "bart"),
    Fixed("activation_function", "gelu"),
    Fixed("scale_embedding", False),
    Fixed("pad_token_id", BART_PADDING),
    "dropout attention_dropout activation_dropout encoder_layerdrop init_std",
    # X-VLA has no decoder or classifier.
    "decoder_layers decoder_attention_heads decoder_ffn_dim decoder_layerdrop classifier_dropout classif_dropout",
    "num_hidden_layers add_bias_logits add_final_layer_norm normalize_before",  # left over from early BART configs
    *COMMON_KEYS,
)
_HEAD = (
    Key("depth", "head.layers", 24),
    Key("hidden_size", "head.width", 1024, COUNT),
    Key("num_heads", "head.heads", 16),
    Key("max_len_seq", "head.positions", 512),
    Key("len_soft_prompts", "head.soft_prompts", 32),
    Key("dim_time", "head.time_width", 32),
    Key("num_domains", "num_domains", 30, COUNT),
    Key("use_hetero_proj", "domain_projections", False),
)


def read_sizes(config: Fields, image_size: int) -> dict[str, Any]:
    """Our `model.*` settings for the two encoders and the head. A new robot takes none of the authors' domains."""
    florence = section(config, "florence_config")
    model = read_keys(florence, [Section("text_config", _LANGUAGE)]) | read_keys(config, _HEAD)
    tower = section(florence, "vision_config")
    vision = read_keys(tower, _VISION) | {"image_size": image_size}
    vision["widths"] = tower.take("dim_embed", vision["widths"])  # Microsoft's name for `embed_dim`
    tower.expect("num_groups", vision["heads"])
    florence.ignore("model_type", "auto_map", "vocab_size", "ignore_index", "image_token_id")
    for part in (tower, florence):
        part.expect("projection_dim", model["language"]["width"])
        finish_config(part)
    model["head"]["mlp"] = int(model["head"]["width"] * config.take_as("mlp_ratio", numbers.Real, 4.0))
    first_free = FIRST_UNPUBLISHED if model["num_domains"] > FIRST_UNPUBLISHED else 0
    return model | {"vision": vision, "first_free_domain": first_free}


def written_sizes(config: XvlaConfig) -> dict[str, Any]:
    """The reverse of `read_sizes`, with Florence-2's config in transformers' form."""
    vision, language, head = config.vision, config.language, config.head
    vision_config = {"num_groups": vision.heads, "projection_dim": language.width, "drop_path_rate": vision.drop_path}
    dropouts = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), language.dropout)
    # LeRobot builds a decoder and then deletes it, so the smallest one will do.
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 1}
    florence = {
        "vision_config": write_keys(vision, _VISION) | vision_config,
        "text_config": write_keys(config, _LANGUAGE) | dropouts | decoder,
    }
    ratio = head.mlp / head.width
    if int(head.width * ratio) < head.mlp:  # the reader rounds the product down
        ratio = math.nextafter(ratio, math.inf)
    return {"florence_config": florence, "mlp_ratio": ratio} | write_keys(config, _HEAD)
