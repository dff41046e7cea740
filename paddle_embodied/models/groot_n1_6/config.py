"""The `model:` section of GR00T N1.6. The defaults are the published size."""

from dataclasses import dataclass

from paddle_embodied.backbones.sizes import SiglipSize
from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import setting
from paddle_embodied.models._groot.config import GrootConfig


@dataclass(frozen=True)
class GrootN16Config(GrootConfig):
    vision: SiglipSize = setting(SiglipSize(), "The vision tower. Its `image_size` sizes the table of positions.")
    image_markers: tuple[int, int] = setting(
        (151_670, 151_671), "Ids of <img> and </img>, which Eagle adds to Qwen3's."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            all(0 <= token < self.vocab_size for token in self.image_markers),
            f"model.image_markers must be below model.vocab_size {self.vocab_size}, not {list(self.image_markers)}.",
        )
        require(not self.language.rope_sections, "GR00T N1.6 has one rotary axis. Unset model.language.rope_sections.")
