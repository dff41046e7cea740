"""The layout of `lerobot/pi05_base`."""

from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models.pi05.config import Pi05Config
from paddle_embodied.models.pi05.policy import Pi05Policy
from paddle_embodied.nn.naming import Renames, upstream_names

_VLM = "paligemma_with_expert.paligemma"
_EXPERT = "paligemma_with_expert.gemma_expert"


def _layout(prefix: str, tower: str, embedding: str, time: str) -> Renames:
    return [
        (r"^vision\.(patch|position)_embedding", r"vision.embeddings.\1_embedding"),
        (r"^vision\.layers", "vision.encoder.layers"),
        (r"^vision\.", f"{_VLM}.model.{tower}."),
        (r"^projector", f"{_VLM}.model.multi_modal_projector.linear"),
        (r"^embed_tokens", f"{_VLM}.{embedding}"),
        (r"^language\.", f"{_VLM}.model.language_model.layers."),
        (r"^expert\.", f"{_EXPERT}.model.layers."),
        (r"^expert_norm", f"{_EXPERT}.model.norm"),
        (r"^time_mlp", time),
        (r"^", prefix),
    ]


def weight_map(policy: Pi05Policy, config: Pi05Config) -> WeightMap:
    embedding = "model.language_model.embed_tokens"
    layouts = [
        _layout(prefix, *names)
        for prefix in ("model.", "")  # LeRobot's saves, and the hub's files
        for names in (
            ("vision_tower", embedding, "time_mlp"),
            ("vision_tower.vision_model", "lm_head", "action_time_mlp"),
        )
    ]
    return WeightMap(
        upstream_names(policy, *layouts),
        ignored=(r".*\.lm_head\.weight", r".*language_model\.norm\.weight", r"(model\.)?state_proj\..*"),
        tied={f"model.{_VLM}.lm_head.weight": f"model.{_VLM}.{embedding}.weight"},
        unused={
            f"model.{_VLM}.model.language_model.norm.weight": (config.language.width,),
            f"model.{_EXPERT}.lm_head.weight": (config.vocab_size, config.expert_width),
        },
    )
