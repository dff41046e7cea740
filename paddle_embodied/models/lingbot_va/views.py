"""Each camera is encoded alone. Their latents, [frames, rows, columns, channels], are then tiled into one picture."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_embodied.backbones.wan_layout import PATCH, from_patches, to_patches


@dataclass(frozen=True)
class Tiling:
    """Cameras whose latents have these rows and columns, under `model.camera_layout`."""

    layout: str
    sizes: tuple[tuple[int, int], ...]

    @property
    def corners(self) -> list[tuple[int, int]]:
        rows, columns = self.sizes[-1]
        if self.layout == "row":
            return [(0, index * columns) for index in range(len(self.sizes))]
        return [(rows, 0), (0, 0), (0, columns)]

    @property
    def size(self) -> tuple[int, int]:
        rows, columns = np.add(self.corners, self.sizes).max(0).tolist()
        return rows, columns

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of tokens."""
        return self.size[0] // PATCH, self.size[1] // PATCH

    @property
    def tokens(self) -> int:
        """In one frame."""
        return self.grid[0] * self.grid[1]

    def _places(self, picture: np.ndarray) -> list[np.ndarray]:
        return [
            picture[:, top : top + rows, left : left + columns]
            for (top, left), (rows, columns) in zip(self.corners, self.sizes, strict=True)
        ]

    def to_tokens(self, views: Sequence[np.ndarray]) -> np.ndarray:
        picture = np.empty((len(views[0]), *self.size, views[0].shape[-1]), np.float32)
        for place, view in zip(self._places(picture), views, strict=True):
            place[:] = view
        return to_patches(picture.transpose(3, 0, 1, 2))

    def to_views(self, tokens: np.ndarray) -> list[np.ndarray]:
        return [view.copy() for view in self._places(from_patches(tokens, *self.size).transpose(1, 2, 3, 0))]
