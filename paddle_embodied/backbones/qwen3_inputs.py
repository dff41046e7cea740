"""Host-side layout for Qwen3 and Qwen3-VL: rotary angles and patches. It imports no Paddle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.backbones.patch_grids import Grid, Resampling, corner_aligned, merge_order
from paddle_embodied.backbones.sizes import Qwen3Size, Qwen3VisionSize
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.nn.positions import Angles, frequencies

_VISION_ROPE_BASE = 10_000.0


def rotary_angles(positions: np.ndarray, size: Qwen3Size) -> Angles:
    """`positions` is [tokens], or [tokens, 3] as time, row and column. They may be fractional.

    The frequencies go to time, row and column in turn. Once the rows or columns have their share, time gets theirs.
    """
    index = np.arange(size.head_size // 2)
    axes = np.zeros_like(index)
    if positions.ndim == 1:
        positions = positions[:, None]
    elif size.rope_sections:
        axes = np.where(index // 3 < np.array(size.rope_sections)[index % 3], index % 3, 0)
    # In float32, as in training: near position 15,000 its rounding moves an angle by 1e-3.
    rates = 1 / np.float32(size.rope_base) ** (index.astype(np.float32) / np.float32(len(index)))
    return Angles.of(np.ascontiguousarray(positions.astype(np.float32)[:, axes]) * rates)


def prompt_positions(is_image: np.ndarray, token_grids: Sequence[Grid]) -> np.ndarray:
    """[tokens, 3] for one prompt, given each image's rows and columns of tokens.

    A text token has the same position on all three axes. An image's tokens add their row and column to its start.
    The text after an image continues from that start plus the image's longer side.
    """
    positions = np.empty((len(is_image), 3), np.int64)
    image_tokens = np.flatnonzero(is_image)
    if len(image_tokens) != sum(rows * columns for rows, columns in token_grids):
        raise ValueError(f"{len(image_tokens)} image tokens do not fill the grids {list(token_grids)}.")
    # Tokens that have their positions, the next free position, and image tokens among those that are done.
    done = following = seen = 0
    for rows, columns in token_grids:
        start, count = image_tokens[seen], rows * columns
        positions[done:start] = following + np.arange(start - done)[:, None]
        following += start - done
        positions[start : start + count] = following + np.indices((1, rows, columns)).reshape(3, -1).T
        done, following, seen = start + count, following + max(rows, columns), seen + count
    positions[done:] = following + np.arange(len(is_image) - done)[:, None]
    return positions


def _patches(image: np.ndarray, size: Qwen3VisionSize) -> np.ndarray:
    """One row a patch, ordered (channel, frame, row, column) like the kernel of the tower's convolution."""
    merge, patch, side = size.merge, size.patch, size.token_side
    blocks = image.reshape(image.shape[0] // side, merge, patch, image.shape[1] // side, merge, patch, 3)
    stills = blocks.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, patch * patch)
    return np.repeat(stills, size.temporal_patch, axis=2).reshape(len(stills), -1)


@dataclass(frozen=True)
class VisionInput:
    """What `Qwen3Vision` takes: the images of a batch, laid end to end."""

    patches: Any
    positions: Resampling
    angles: Angles
    ranges: Ranges

    @classmethod
    def of(cls, images: Sequence[np.ndarray], size: Qwen3VisionSize) -> Self:
        """`images` are [H, W, 3] as `compact` gives them, with sides that are multiples of `size.token_side`."""
        grids = [(image.shape[0] // size.patch, image.shape[1] // size.patch) for image in images]
        cells = np.concatenate([np.stack(np.divmod(merge_order(grid, size.merge), grid[1]), 1) for grid in grids])
        rates = frequencies(size.width // size.heads // 4, _VISION_ROPE_BASE).astype(np.float32)
        return cls(
            np.concatenate([_patches(image, size) for image in images]),
            Resampling.of(grids, size.position_side, size.merge, corner_aligned),
            Angles.of((cells[:, :, None].astype(np.float32) * rates).reshape(len(cells), -1)),
            Ranges.blocks([rows * columns for rows, columns in grids]),
        )
