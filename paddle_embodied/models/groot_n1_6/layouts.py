"""N1.6 in Isaac-GR00T's folder. The folder says nothing of Eagle, whose sizes and tokenizer are in NVIDIA's code."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Export, cannot_express
from paddle_embodied.core.text import FileTokenizer
from paddle_embodied.layouts.keys import Fields
from paddle_embodied.models._groot.layouts.network import size_keys
from paddle_embodied.models._groot.layouts.nvidia import NvidiaLayout
from paddle_embodied.models._groot.processing import minimum_in_effect
from paddle_embodied.models.groot_n1_6.config import TAGS, GrootN16Config

logger = logging.getLogger(__name__)

EAGLE = "nvidia/Eagle-Block2A-2B-v2"
TOKENIZER = "Qwen/Qwen3-1.7B"
PUBLISHED = GrootN16Config()  # its backbone is the only one that NVIDIA's loader builds
_TOKEN_SIDE = 28
_MIN_PIXELS = 4 * _TOKEN_SIDE**2


class GrootN16Layout(NvidiaLayout):
    model_type = "Gr00tN1d6"
    tags = TAGS
    pretraining_tags = frozenset(("robocasa_panda_omron", "gr1", "behavior_r1_pro"))
    sizes, head_layers = size_keys(language_layers=16, horizon=16, width=29), 32
    keeps_statistics = True

    def read_backbone(self, folder: Folder, config: Fields, model: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        config.expect("model_name", EAGLE)
        edge = model.get("image_edge", PUBLISHED.image_edge)
        settings = {"min_image_pixels": minimum_in_effect(edge, _TOKEN_SIDE, _MIN_PIXELS)}
        if model["language"]["layers"] < PUBLISHED.tune_top_llm_layers:
            settings["tune_top_llm_layers"] = model["language"]["layers"]
        return settings, TOKENIZER

    def write_backbone(self, export: Export, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        config: GrootN16Config = export.model.config
        all_layers = dataclasses.replace(config.language, layers=PUBLISHED.language.layers)
        backbone = dataclasses.replace(config, language=all_layers, tune_top_llm_layers=0)
        for key in ("vision", "language", "vocab_size", "image_markers"):
            if getattr(backbone, key) != getattr(PUBLISHED, key):
                raise cannot_express(self.name, f"another model.{key} than Eagle's, which is fixed in NVIDIA's code")
        if not isinstance(export.model.tokenizer, FileTokenizer):
            raise cannot_express(self.name, "another tokenizer than Qwen3's")
        if config.head.context_layers:
            raise cannot_express(self.name, "model.head.context_layers for N1.6")
        ours, theirs = (
            minimum_in_effect(config.image_edge, _TOKEN_SIDE, n) for n in (config.min_image_pixels, _MIN_PIXELS)
        )
        if ours != theirs:
            raise cannot_express(self.name, f"another model.min_image_pixels than Eagle's {_MIN_PIXELS}")
        robots = export.model.robots.values()
        if any(height != width for robot in robots for height, width in robot.active_cameras.values()):
            logger.warning(
                "Isaac-GR00T's N1.6 code has padded every view to a square since February 2026, and has no setting for "
                f"it. This policy needs {'that code' if config.pad_to_square else 'earlier code'}."
            )
        # NVIDIA's N1.6 does not read `letter_box_transform`. It is written for our own reader.
        own = {"torch_dtype": "float32", "letter_box_transform": config.pad_to_square}
        return own | {"model_name": EAGLE}, {"model_name": EAGLE, "model_type": "eagle"}
