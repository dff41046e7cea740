"""Host-side layout for images of any size: merged patches, resized position tables, and their place in a prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.core.ranges import offsets

Grid = tuple[int, int]  # rows and columns of patches
AxisWeights = Callable[[int, int], np.ndarray]  # (table side, patches) -> [patches, table side]


def merge_order(grid: Grid, merge: int) -> np.ndarray:
    """Patch numbers, ordered so that each square of `merge` x `merge` is a run and merging is a reshape."""
    rows, columns = grid
    return np.arange(rows * columns).reshape(rows // merge, merge, columns // merge, merge).swapaxes(1, 2).ravel()


def corner_aligned(side: int, count: int) -> np.ndarray:
    """Linear interpolation in which the first and last patches sit on the table's ends."""
    return np.maximum(0, 1 - np.abs(np.linspace(0, side - 1, count)[:, None] - np.arange(side)))


def antialiased(side: int, count: int) -> np.ndarray:
    """Linear interpolation between cell centres, whose triangle widens when it shrinks."""
    scale = side / count
    distance = np.abs((np.arange(count)[:, None] + 0.5) * scale - (np.arange(side) + 0.5))
    weights = np.maximum(0, 1 - distance / max(scale, 1))
    return weights / weights.sum(1, keepdims=True)


def _taps(weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    heaviest = np.argsort(-weights, axis=1, kind="stable")[:, :count]
    return heaviest, np.take_along_axis(weights, heaviest, axis=1)


@dataclass(frozen=True)
class Resampling:
    """A square table of positions, resized once for each distinct grid of a batch."""

    rows: Any  # [cells, taps]: rows of the table
    weights: Any  # [cells, taps, 1]
    cells: Any  # [patches]: the cell of each patch, in `merge_order`

    @classmethod
    def of(cls, grids: Sequence[Grid], side: int, merge: int, axis_weights: AxisWeights) -> Self:
        distinct = sorted(set(grids))
        axes = {count: axis_weights(side, count) for grid in distinct for count in grid}
        taps = max(int((axis > 0).sum(1).max()) for axis in axes.values())
        rows, weights = [], []
        for grid in distinct:
            (down, down_weights), (across, across_weights) = (_taps(axes[count], taps) for count in grid)
            rows.append((side * down[:, None, :, None] + across[:, None]).reshape(-1, taps**2))
            weights.append((down_weights[:, None, :, None] * across_weights[:, None]).reshape(-1, taps**2, 1))
        starts = dict(zip(distinct, offsets(map(len, rows)), strict=False))
        cells = np.concatenate([starts[grid] + merge_order(grid, merge) for grid in grids])
        return cls(np.concatenate(rows), np.concatenate(weights).astype(np.float32), cells)


@dataclass(frozen=True)
class Splice:
    """Where image tokens and text tokens go in prompts laid end to end."""

    text: Any  # ids of the tokens that are not images
    order: Any  # for each token, its row of [image tokens, text tokens]
    image_rows: Any  # for each token, its row of [image tokens, one row of zeros]

    @classmethod
    def of(cls, tokens: np.ndarray, is_image: np.ndarray) -> Self:
        images, nth_image = int(is_image.sum()), np.cumsum(is_image) - 1
        order = np.where(is_image, nth_image, images + np.cumsum(~is_image) - 1)
        return cls(tokens[~is_image].astype(np.int64), order, np.minimum(order, images))
