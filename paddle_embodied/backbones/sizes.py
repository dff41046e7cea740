"""The sizes of the backbones, which configs name without importing Paddle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.backbones.patch_grids import merge_order
from paddle_embodied.core.errors import require
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.core.settings import setting
from paddle_embodied.transforms.images import patchify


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


Stages = tuple[int, int, int, int]
GRID_POSITIONS = 50  # rows of the tables that place a token in DaViT's last grid
FRAME_POSITIONS = 100  # rows of the table that places a frame in a video
TOTAL_STRIDE = 32


@dataclass(frozen=True)
class DavitSize:
    """The defaults are Florence-2-large's. Each tuple has a value for each of the four stages."""

    depths: Stages = setting((1, 1, 9, 1), "Pairs of a window block and a channel block.")
    widths: Stages = setting((256, 512, 1024, 2048), "Width of a token.")
    heads: Stages = setting((8, 16, 32, 64), "Heads of window attention, and groups of channel attention.")
    window: int = setting(12, "Side of an attention window, in tokens.", least=1)
    image_size: int = setting(224, "Side of an image, in pixels.", least=1, most=GRID_POSITIONS * TOTAL_STRIDE)
    drop_path: float = setting(
        0.1, "Chance that the last block is skipped; the first never is.", least=0, most=0.99, inherit=False
    )

    def __post_init__(self) -> None:
        require(min(self.depths) >= 0 and min(*self.widths, *self.heads) >= 1, "DaViT's sizes must be positive.")
        require(
            not any(width % heads for width, heads in zip(self.widths, self.heads, strict=True)),
            f"DaViT's widths {list(self.widths)} must divide by its heads {list(self.heads)}.",
        )
        require(self.widths[-1] % 2 == 0, "DaViT's last width must be even.")

    @property
    def tokens(self) -> int:
        """For one image: a token for each cell of the last grid, and one for their mean."""
        return 1 + math.ceil(self.image_size / TOTAL_STRIDE) ** 2


@dataclass(frozen=True)
class BartSize:
    """The defaults are the encoder of Florence-2-large."""

    layers: int = setting(12, "Encoder layers.", least=1)
    width: int = setting(1024, "Width of a token.", least=1)
    heads: int = setting(16, "Attention heads.", least=1)
    mlp: int = setting(4096, "Width of the MLP.", least=1)
    vocab_size: int = setting(51_289, "Rows of the token embedding.", least=2)
    positions: int = setting(4096, "The longest sequence.", least=1)
    dropout: float = setting(
        0.1, "On attention weights, activations and each branch.", least=0, most=0.99, inherit=False
    )

    def __post_init__(self) -> None:
        require(self.width % self.heads == 0, f"BART's width {self.width} must divide by its {self.heads} heads.")


TOWER = SiglipSize(layers=12, width=768, heads=12, mlp=3072, patch=16, image_size=512)
LANGUAGE_256M = Qwen3Size(30, 576, 9, 3, 64, 1536, rope_base=1e5, qk_norm=False, epsilon=1e-5)
LANGUAGE_500M = Qwen3Size(32, 960, 15, 5, 64, 2560, rope_base=1e5, qk_norm=False, epsilon=1e-5)


@dataclass(frozen=True)
class Tiles:
    """What the tower takes. The patches of one token lie next to each other, so pixel shuffle is a reshape."""

    patches: Any
    positions: Any
    ranges: Ranges

    @classmethod
    def of(cls, tiles: Sequence[np.ndarray], size: SiglipSize, pixel_shuffle: int, lag: bool = False) -> Self:
        """Squares of one size. If that is not the tower's, each patch takes the learnt position that it falls on.

        With `lag`, a patch on the border between two positions takes the earlier one.
        """
        side, learnt = len(tiles[0]) // size.patch, size.image_size // size.patch
        order = merge_order((side, side), pixel_shuffle)
        cells = np.maximum(np.arange(side) * learnt - lag, 0) // side
        positions = (cells[:, None] * learnt + cells).ravel()[order]
        patches = np.concatenate([patchify(tile[None], size.patch)[order] for tile in tiles])
        return cls(patches, np.tile(positions, len(tiles)), Ranges.blocks([side * side] * len(tiles)))
