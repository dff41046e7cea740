"""The tensors' names in LeRobot's SmolVLA, and in the SmolVLM2 that it starts from."""

from paddle_embodied.core.weights import WeightMap
from paddle_embodied.layouts.smolvlm import VISION_RENAMES
from paddle_embodied.models.smolvla.config import SmolVlaConfig
from paddle_embodied.models.smolvla.policy import SmolVlaPolicy
from paddle_embodied.nn.naming import upstream_names

_VLM = "model.vlm_with_expert.vlm."
_BACKBONE = [
    *VISION_RENAMES,
    (r"^embed_tokens", "model.text_model.embed_tokens"),
    (r"^language", "model.text_model.layers"),
    (r"^head\.norm", "model.text_model.norm"),
    (r"^head\.lm_head", "lm_head"),
]
_EXPERT = [
    (r"^expert_norm", "model.vlm_with_expert.lm_expert.norm"),
    (r"^expert", "model.vlm_with_expert.lm_expert.layers"),
    (r"^(state_proj|action_)", r"model.\1"),
]
_HEAD = r"head\..*"  # one of our runs that learnt no text has none


def weight_map(policy: SmolVlaPolicy, config: SmolVlaConfig) -> WeightMap:
    tensors = upstream_names(policy, [*_BACKBONE, (r"^(model\.|lm_head)", rf"{_VLM}\1"), *_EXPERT])
    if config.text.head:
        return WeightMap(tensors, optional=(_HEAD,))
    width = config.language.width
    unused = {f"{_VLM}model.text_model.norm.weight": (width,), f"{_VLM}lm_head.weight": (config.vocab_size, width)}
    return WeightMap(tensors, unused=unused)


def backbone_map(policy: SmolVlaPolicy) -> WeightMap:
    """Layers past those that the config keeps are left out."""
    return WeightMap(
        upstream_names(policy, _BACKBONE),
        ignored=(
            r"model\.(text_model|vision_model\.encoder)\.layers\..*",
            r"(model\.text_model\.norm|lm_head)\.weight",
        ),
        optional=(r"(expert|state_proj|action_).*", _HEAD),
    )
