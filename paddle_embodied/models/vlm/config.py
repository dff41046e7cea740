"""The `model:` and `data:` sections of the vlm family. The defaults are SmolVLM2-256M."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from paddle_embodied.backbones.sizes import LANGUAGE_256M, TOWER, Qwen3Size, Qwen3VisionSize, SiglipSize
from paddle_embodied.core.config import DataConfig, ModelConfig, ReaderConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import setting
from paddle_embodied.packing.image_rules import ImageLimits


@dataclass(frozen=True)
class VlmConfig(ModelConfig):
    architecture: Literal["smolvlm", "qwen3_vl"] = setting("smolvlm", "Which model.")
    vision: SiglipSize = setting(TOWER, "SmolVLM2's vision tower.")
    pixel_shuffle: int = setting(4, "SmolVLM2: side of the square of patches that becomes one token.", least=1)
    qwen_vision: Qwen3VisionSize = setting(Qwen3VisionSize(), "Qwen3-VL's vision tower.")
    language: Qwen3Size = setting(LANGUAGE_256M, "The language model.")
    vocab_size: int = setting(49_280, "Rows of the token embedding.", least=1)
    tie_embeddings: bool = setting(False, "The output layer is the token embedding.")
    images: ImageLimits = setting(ImageLimits(), "Changes to the processor's image sizes, as given to `pack`.")
    logit_rows: int = setting(256, "Answer tokens whose logits are held at one time.", least=1, inherit=False)
    freeze_vision_encoder: bool = setting(
        False, "Freeze the vision tower, but not what joins it to the language.", inherit=False
    )

    def __post_init__(self) -> None:
        is_smol = self.architecture == "smolvlm"
        unused = ("qwen_vision",) if is_smol else ("vision", "pixel_shuffle")
        for name in unused:
            require(
                getattr(self, name) == getattr(VlmConfig, name),
                f"model.{name} means nothing to the architecture {self.architecture}. Leave it out.",
            )
        side = self.vision.image_size // self.vision.patch
        require(side % self.pixel_shuffle == 0, f"model.pixel_shuffle must divide the {side} patches along a tile.")
        require(
            is_smol or len(self.qwen_vision.deepstack) <= self.language.layers,
            "model.qwen_vision.deepstack lists more layers than the language model has.",
        )


@dataclass(frozen=True)
class VlmDataConfig(DataConfig):
    validation_path: str | None = setting(None, "A packed or raw JSONL file to validate on.")
    max_row_tokens: int = setting(32_768, "A longer pack or raw sample is an error.", least=1)

    def __post_init__(self) -> None:
        plain = DataConfig()
        loading: tuple[str, ...] = ("mixture", "match_datasets", "frame_cache_gb", "shuffle_window", "jpeg_quality")
        loading += ("augmentation", "relative_actions")
        for name in (*(field.name for field in dataclasses.fields(ReaderConfig)), *loading):
            require(
                getattr(self, name) == getattr(plain, name),
                f"data.{name} is for robot datasets, and vlm trains on one JSONL file. Leave it out.",
            )
