"""The sizes of SigLIP and Gemma. Apart from the layers, so that configs load without Paddle."""

from dataclasses import dataclass

from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import setting


@dataclass(frozen=True)
class SiglipSize:
    """The defaults are So400m."""

    layers: int = setting(27, "Encoder layers.", least=1)
    width: int = setting(1152, "Width of a token.", least=1)
    heads: int = setting(16, "Attention heads.", least=1)
    mlp: int = setting(4304, "Width of the MLP.", least=1)
    patch: int = setting(14, "Side of a patch, in pixels.", least=1)
    image_size: int = setting(224, "Side of an image, in pixels.", least=1)

    def __post_init__(self) -> None:
        require(self.width % self.heads == 0, f"The vision width {self.width} must divide by its {self.heads} heads.")
        require(self.image_size % self.patch == 0, f"image_size {self.image_size} must divide by patch {self.patch}.")

    @property
    def tokens(self) -> int:
        return (self.image_size // self.patch) ** 2


@dataclass(frozen=True)
class GemmaSize:
    """The defaults are Gemma 2B."""

    layers: int = setting(18, "Decoder layers.", least=1)
    width: int = setting(2048, "Width of a token.", least=2)
    heads: int = setting(8, "Query heads.", least=1)
    key_heads: int = setting(1, "Key and value heads.", least=1)
    head_size: int = setting(256, "Width of a head.", least=2)
    mlp: int = setting(16384, "Width of the MLP.", least=1)

    def __post_init__(self) -> None:
        require(self.heads % self.key_heads == 0, f"{self.heads} heads must divide by {self.key_heads} key heads.")
        require(self.head_size % 2 == 0 and self.width % 2 == 0, "Gemma's head_size and width must be even.")
