"""The `model:` section of GR00T N1.6. The defaults are the published size."""

from dataclasses import dataclass

from paddle_embodied.backbones.sizes import SiglipSize
from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import setting
from paddle_embodied.models._groot.config import GrootConfig, with_default
from paddle_embodied.models._groot.embodiments import NEW_TAG, Tags

TAGS = Tags(
    {
        "oxe_google": 0,
        "oxe_widowx": 1,
        "libero_panda": 2,
        "unitree_g1": 8,
        NEW_TAG: 10,
        "robocasa_panda_omron": 13,
        "oxe_droid": 16,
        "gr1": 20,
        "behavior_r1_pro": 24,
    }
)


@dataclass(frozen=True)
class GrootN16Config(GrootConfig):
    vision: SiglipSize = setting(SiglipSize(), "The vision tower. Its `image_size` sizes the table of positions.")
    image_markers: tuple[int, int] = setting(
        (151_670, 151_671), "Ids of <img> and </img>, which Eagle adds to Qwen3's."
    )
    # This dropout passes on to a later run, because the weights have a mask token only while it is on.
    state_token_dropout: float = with_default("state_token_dropout", 0.0, inherit=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            all(0 <= token < self.vocab_size for token in self.image_markers),
            f"model.image_markers must be below model.vocab_size {self.vocab_size}, not {list(self.image_markers)}.",
        )
        require(not self.language.rope_sections, "GR00T N1.6 has one rotary axis. Unset model.language.rope_sections.")
