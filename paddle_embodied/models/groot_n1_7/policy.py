"""GR00T N1.7's network, and its layout in `nvidia/GR00T-N1.7-3B`."""

from paddle_embodied.backbones.qwen3 import Qwen3Model
from paddle_embodied.backbones.qwen3_vl import VISION_RENAMES, Qwen3Vision
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._groot.head import HEAD_RENAMES, ActionHead
from paddle_embodied.models._groot.policy import GrootPolicy
from paddle_embodied.models.groot_n1_7.config import GrootN17Config
from paddle_embodied.nn.naming import upstream_names

_BACKBONE = "backbone.model.model"
_EMBEDDING = r"model\.language_model\.embed_tokens"


def build(config: GrootN17Config, state_width: int, action_width: int) -> GrootPolicy:
    return GrootPolicy(
        config,
        Qwen3Vision(config.vision, config.language.width),
        Qwen3Model(config.language, config.vocab_size, final_norm=False),
        ActionHead(config, state_width, action_width, learns_mask=False),
    )


def weight_map(policy: GrootPolicy, config: GrootN17Config, optional: tuple[str, ...]) -> WeightMap:
    renames = [*VISION_RENAMES, *HEAD_RENAMES, (r"^(visual|language_model)\.", rf"{_BACKBONE}.\1.")]
    in_lerobot = [*renames, (r"^", "_groot_model.")]
    # A file that stores the tied embedding once may keep either of its names.
    layouts = [[*layout, *end] for layout in (renames, in_lerobot) for end in ([], [(_EMBEDDING, "lm_head")])]
    return WeightMap(
        upstream_names(policy, *layouts),
        ignored=(r"_groot_model\.backbone\.model\.(lm_head|model\.language_model\.norm)\.weight",),
        optional=optional,
        tied={"backbone.model.lm_head.weight": f"{_BACKBONE}.language_model.embed_tokens.weight"},
        unused={f"{_BACKBONE}.language_model.norm.weight": (config.language.width,)},
    )
