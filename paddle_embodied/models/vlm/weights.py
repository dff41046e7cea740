"""The layouts of SmolVLM2 and Qwen3-VL in transformers."""

from paddle_embodied.backbones.qwen3_vl import VISION_RENAMES
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.layouts import smolvlm
from paddle_embodied.models.vlm.policy import VlmPolicy
from paddle_embodied.nn.naming import Renames, upstream_names

_LAYOUTS: dict[str, Renames] = {
    "smolvlm": [*smolvlm.VISION_RENAMES, (r"^language", "model.text_model")],
    "qwen3_vl": [*VISION_RENAMES, (r"^visual", "model.visual"), (r"^language", "model.language_model")],
}


def weight_map(policy: VlmPolicy) -> WeightMap:
    tensors = upstream_names(policy, [*_LAYOUTS[policy.config.architecture], (r"^head\.", "")])
    embedding = tensors["language.embed_tokens.weight"].names[0]
    return WeightMap(tensors, tied={"lm_head.weight": embedding} if policy.config.tie_embeddings else {})
