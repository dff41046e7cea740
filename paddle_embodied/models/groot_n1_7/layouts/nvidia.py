"""N1.7 in Isaac-GR00T's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Export, cannot_express
from paddle_embodied.layouts.keys import Fields
from paddle_embodied.models._groot.layouts.network import size_keys
from paddle_embodied.models._groot.layouts.nvidia import NvidiaLayout
from paddle_embodied.models.groot_n1_7.config import TAGS, GrootN17Config
from paddle_embodied.models.groot_n1_7.layouts import backbone


def backbone_keys(location: str, config: GrootN17Config) -> dict[str, Any]:
    """What N1.7 adds to `config.json`."""
    keys = {"model_name": location, "dtype": "float32", "load_bf16": False}
    # Without this key, LeRobot would build the published blocks.
    return keys if config.head.context_layers else keys | {"vl_self_attention_cfg": None}


class GrootN17Layout(NvidiaLayout):
    model_type = "Gr00tN1d7"
    tags = TAGS
    pretraining_tags = frozenset(tag for tag in TAGS.first if tag.startswith(("oxe_droid", "xdof", "real_")))
    sizes, head_layers = size_keys(language_layers=12, horizon=40, width=132), 16
    keeps_statistics = False

    def read_backbone(self, folder: Folder, config: Fields, model: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        location = backbone.find(folder, config.take("model_name", backbone.COSMOS))
        sizes = backbone.read_sizes(location)
        least = backbone.read_min_pixels(location, model.get("image_edge", GrootN17Config.image_edge), sizes)
        return sizes | {"min_image_pixels": least}, location

    def write_backbone(self, export: Export, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        config: GrootN17Config = export.model.config
        if config.stretch_to_square:
            raise cannot_express(self.name, "model.stretch_to_square, which only LeRobot does")
        location = backbone.write_backbone(export, folder, self.name)
        options = {
            "model_name": location,
            "model_type": "qwen",
            "letter_box_transform": config.pad_to_square,
            "state_dropout_prob": config.state_dropout,
        }
        return backbone_keys(location, config), options
