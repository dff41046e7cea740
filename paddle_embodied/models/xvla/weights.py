"""X-VLA's two layouts: LeRobot's, over transformers' Florence-2, and the authors', over Microsoft's."""

import dataclasses

from paddle_embodied.core.weights import Upstream, WeightMap
from paddle_embodied.models.xvla.policy import DOMAIN_LAYERS, XvlaPolicy
from paddle_embodied.nn.naming import Renames, upstream_names

_PREFIXES = ("model.", "")  # LeRobot's files, and the authors'
_PROJECTION = "projector.image_projection.weight"
_COMMON: Renames = [
    (r"^(blocks\.\d+)\.(qkv|proj)", r"\1.attn.\2"),
    (r"^(blocks\.\d+)\.fc", r"\1.mlp.fc"),
    (r"^pos_emb\.weight", "pos_emb"),
    (r"^(?!vision|projector|language)", "transformer."),
    (r"^(language\.layers\.\d+)\.(\w+_proj)", r"\1.self_attn.\2"),
    (r"^vision\.", "vlm.vision_tower."),
    (r"spatial_block\.attn", "spatial_block.window_attn"),
    (r"channel_block\.attn", "channel_block.channel_attn"),
    (r"frame_codes", "visual_temporal_embed.pos_idx_to_embed"),
]
_TRANSFORMERS: Renames = [
    (r"(row|column)_embeddings", r"image_position_embed.\1_embeddings"),
    (r"^projector\.", "vlm.multi_modal_projector."),
    (r"^language\.", "vlm.language_model.encoder."),
]
_MICROSOFT: Renames = [
    (r"(row|column)_embeddings", r"image_pos_embed.\1_embeddings"),
    (r"^projector\.", "vlm."),
    (r"^language\.", "vlm.language_model.model.encoder."),
    (r"(convs\.\d)\.conv", r"\1.proj"),
    (r"(_block\.conv\d)", r"\1.fn.dw"),
    (r"(window_attn|channel_attn)", r"\1.fn"),
    (r"\.ffn\.", ".ffn.fn.net."),
    (r"spatial_block\.norm1", "spatial_block.window_attn.norm"),
    (r"channel_block\.norm1", "channel_block.channel_attn.norm"),
    (r"_block\.norm2", "_block.ffn.norm"),
]


def weight_map(policy: XvlaPolicy) -> WeightMap:
    layouts = [[*_COMMON, *names, ("^", prefix)] for names in (_TRANSFORMERS, _MICROSOFT) for prefix in _PREFIXES]
    tensors = upstream_names(policy, *layouts)
    positions, embedding = tensors["pos_emb.weight"], tensors["language.embed_tokens.weight"]
    tensors["pos_emb.weight"] = dataclasses.replace(positions, shape=(1, *positions.shape))
    # The token embedding is tied, and a file may keep either of its names.
    shared = tuple(name.replace("encoder.embed_tokens", "shared") for name in embedding.names)
    tensors["language.embed_tokens.weight"] = dataclasses.replace(embedding, names=embedding.names + shared)
    # Microsoft's projection is a bare matrix, the other way round.
    bare = Upstream(tuple(f"{prefix}vlm.image_projection" for prefix in _PREFIXES), tensors[_PROJECTION].shape[::-1])
    return WeightMap(
        tensors,
        ignored=(r"(model\.)?vlm\.language_model\.final_logits_bias",),
        optional=tuple(rf"{layer}\..*" for layer in DOMAIN_LAYERS),
        tied={shared[0]: embedding.names[0]},
        alternatives={_PROJECTION: bare},
    )
