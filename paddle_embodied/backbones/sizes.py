"""The sizes of SigLIP, Gemma and Qwen3. Apart from the layers, so that configs load without Paddle."""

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


@dataclass(frozen=True)
class Qwen3Size:
    """The defaults are Qwen3 1.7B. Without `qk_norm` the layer is Llama's."""

    layers: int = setting(28, "Decoder layers.", least=1)
    width: int = setting(2048, "Width of a token.", least=1)
    heads: int = setting(16, "Query heads.", least=1)
    key_heads: int = setting(8, "Key and value heads.", least=1)
    head_size: int = setting(128, "Width of a head.", least=2)
    mlp: int = setting(6144, "Width of the MLP.", least=1)
    rope_base: float = setting(1e6, "Base of the rotary frequencies.", least=1)
    rope_sections: tuple[int, ...] = setting((), "Rotary frequencies for time, rows and columns. Empty: one axis.")
    qk_norm: bool = setting(True, "Normalise each head's queries and keys.")
    epsilon: float = setting(1e-6, "Epsilon of the RMS norms.", least=0)

    def __post_init__(self) -> None:
        require(self.heads % self.key_heads == 0, f"{self.heads} heads must divide by {self.key_heads} key heads.")
        require(self.head_size % 2 == 0, f"The language model's head_size must be even, not {self.head_size}.")
        sections, half = self.rope_sections, self.head_size // 2
        require(
            not sections or (len(sections) == 3 and min(sections) >= 0 and sum(sections) == half),
            f"rope_sections must be three counts that add up to half of head_size ({half}), not {list(sections)}.",
        )


@dataclass(frozen=True)
class Qwen3VisionSize:
    """The defaults are the tower of Qwen3-VL 2B."""

    layers: int = setting(24, "Encoder layers.", least=1)
    width: int = setting(1024, "Width of a patch.", least=4)
    heads: int = setting(16, "Attention heads.", least=1)
    mlp: int = setting(4096, "Width of the MLP.", least=1)
    patch: int = setting(16, "Side of a patch, in pixels.", least=1)
    temporal_patch: int = setting(2, "Frames in a patch. A still image is repeated.", least=1)
    merge: int = setting(2, "Side of the square of patches that becomes one token.", least=1)
    position_side: int = setting(48, "Side of the learned table of positions.", least=1)
    deepstack: tuple[int, ...] = setting((5, 11, 17), "Layers whose output is added into the first decoder layers.")

    def __post_init__(self) -> None:
        require(
            self.width % (4 * self.heads) == 0,
            f"The vision width {self.width} must divide by 4 times its {self.heads} heads.",
        )
        require(
            list(self.deepstack) == sorted(set(self.deepstack) & set(range(self.layers))),
            f"deepstack must list rising layers from 0 to {self.layers - 1}, not {list(self.deepstack)}.",
        )

    @property
    def token_side(self) -> int:
        """Pixels along the side of one language token."""
        return self.patch * self.merge
