"""GR00T N1.6's network, and its layout in `nvidia/GR00T-N1.6-3B`."""

from paddle_embodied.backbones.eagle import EagleVision
from paddle_embodied.backbones.qwen3 import Qwen3Model
from paddle_embodied.backbones.sizes import SiglipSize
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._groot.head import HEAD_RENAMES, ActionHead
from paddle_embodied.models._groot.policy import GrootPolicy
from paddle_embodied.models.groot_n1_6.config import GrootN16Config
from paddle_embodied.nn.naming import Renames, upstream_names

_TOWER = "backbone.model.vision_model.vision_model"
_LANGUAGE = "backbone.model.language_model"
_MASK_TOKEN = r"action_head\.mask_token"  # only a model trained with state dropout has it
_RENAMES: Renames = [
    *HEAD_RENAMES,
    (r"^visual\.connector\.norm", "backbone.model.mlp1.0"),
    (r"^visual\.connector\.mlp\.fc1", "backbone.model.mlp1.1"),
    (r"^visual\.connector\.mlp\.fc2", "backbone.model.mlp1.3"),
    (r"^visual\.(patch|position)_embedding", r"visual.embeddings.\1_embedding"),
    (r"^visual\.blocks", "visual.encoder.layers"),
    (r"^visual", _TOWER),
    (r"^language_model", f"{_LANGUAGE}.model"),
]


def build(config: GrootN16Config, state_width: int, action_width: int) -> GrootPolicy:
    return GrootPolicy(
        config,
        EagleVision(config.vision, config.language.width),
        Qwen3Model(config.language, config.vocab_size),
        ActionHead(config, state_width, action_width, learns_mask=config.state_token_dropout > 0),
    )


def _pooling_head(size: SiglipSize) -> dict[str, tuple[int, ...]]:
    """The tower's last part, which Eagle carries and never reads."""
    width = size.width
    weights: dict[str, tuple[int, ...]] = {
        "attention.in_proj_": (3 * width, width),
        "attention.out_proj.": (width, width),
        "layernorm.": (width,),
        "mlp.fc1.": (size.mlp, width),
        "mlp.fc2.": (width, size.mlp),
    }
    shapes: dict[str, tuple[int, ...]] = {f"{_TOWER}.head.probe": (1, 1, width)}
    for name, shape in weights.items():
        shapes |= {f"{_TOWER}.head.{name}weight": shape, f"{_TOWER}.head.{name}bias": shape[:1]}
    return shapes


def weight_map(policy: GrootPolicy, config: GrootN16Config, optional: tuple[str, ...]) -> WeightMap:
    return WeightMap(
        upstream_names(policy, _RENAMES, [*_RENAMES, (r"model\.embed_tokens", "lm_head")]),
        ignored=(_MASK_TOKEN,),
        optional=(*optional, _MASK_TOKEN),
        tied={f"{_LANGUAGE}.lm_head.weight": f"{_LANGUAGE}.model.embed_tokens.weight"},
        unused=_pooling_head(config.vision),
    )
