"""The layout of the released DreamZero checkpoints, and of the plain Wan files that training starts from."""

from paddle_embodied.backbones.wan_dit import diffusers_names, original_names
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models.dreamzero.policy import ROBOT_LAYERS, DreamZeroPolicy
from paddle_embodied.nn.naming import upstream_names


def weight_map(policy: DreamZeroPolicy) -> WeightMap:
    wan = original_names("dit.")
    optional = [rf"{layer}\..*" for layer in ROBOT_LAYERS]
    if not policy.config.reads_first_frame:  # Wan2.2 has no image cross-attention
        optional += [r"dit\.img_emb\..*", r".*\.cross_attn\.\w+_img\..*"]
    return WeightMap(
        upstream_names(policy, [*wan, ("^", "action_head.model.")], wan, diffusers_names("dit.")),
        ignored=(r"action_head\.(text_encoder|image_encoder|vae)\..*",),
        optional=tuple(optional),
    )
