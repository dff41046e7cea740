"""Host-side layout for Eagle 3's vision tower. It imports no Paddle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.backbones.patch_grids import Resampling, antialiased
from paddle_embodied.backbones.sizes import SiglipSize
from paddle_embodied.core.ranges import Ranges

MERGE = 2  # side of the square of patches that becomes one token


def _patches(image: np.ndarray, patch: int) -> np.ndarray:
    """One row a patch, ordered (row, column, channel). The four patches of a token are consecutive."""
    side = MERGE * patch
    blocks = image.reshape(image.shape[0] // side, MERGE, patch, image.shape[1] // side, MERGE, patch, 3)
    return blocks.transpose(0, 3, 1, 4, 2, 5, 6).reshape(-1, 3 * patch * patch)


@dataclass(frozen=True)
class EagleInput:
    """What `EagleVision` takes: the images of a batch, laid end to end."""

    patches: Any
    positions: Resampling
    ranges: Ranges

    @classmethod
    def of(cls, images: Sequence[np.ndarray], size: SiglipSize) -> Self:
        """`images` are [H, W, 3] as `compact` gives them, with sides that are multiples of two patches."""
        grids = [(image.shape[0] // size.patch, image.shape[1] // size.patch) for image in images]
        return cls(
            np.concatenate([_patches(image, size.patch) for image in images]),
            Resampling.of(grids, size.image_size // size.patch, MERGE, antialiased),
            Ranges.blocks([rows * columns for rows, columns in grids]),
        )
