"""DreamZero sees a robot's cameras as one picture, and learns from the prompt alone which robot it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Prompts are inputs of the released weights, and have to be these to the letter.
NEGATIVE_PROMPT = (
    "Vibrant colors, overexposed, static, blurry details, text, subtitles, style, artwork, painting, image, still, "
    "grayscale, dull, worst quality, low quality, JPEG artifacts, ugly, mutilated, extra fingers, bad hands, bad face, "
    "deformed, disfigured, mutated limbs, fused fingers, stagnant image, cluttered background, three legs, "
    "many people in the background, walking backwards."
)


class Tile(NamedTuple):
    row: int
    column: int
    columns: int = 1  # a wider tile repeats each column of pixels


@dataclass(frozen=True)
class Mosaic:
    tiles: dict[str, Tile]  # by what the camera shows, in the order of the robot's cameras
    template: str

    def prompt(self, instruction: str) -> str:
        return self.template.format(task=instruction.lower())

    def size(self, view_size: tuple[int, int]) -> tuple[int, int]:
        rows = max(tile.row + 1 for tile in self.tiles.values())
        return rows * view_size[0], max(tile.column + tile.columns for tile in self.tiles.values()) * view_size[1]

    def join(self, views: Sequence[np.ndarray | None]) -> np.ndarray:
        """Equal clips [T, H, W, 3] as one. An absent camera, like an empty tile, is black."""
        frames, height, width, _ = next(view for view in views if view is not None).shape
        picture = np.zeros((frames, *self.size((height, width)), 3), np.float32)
        for view, tile in zip(views, self.tiles.values(), strict=True):
            if view is not None:
                top, left = tile.row * height, tile.column * width
                picture[:, top : top + height, left : left + tile.columns * width] = view.repeat(tile.columns, axis=2)
        return picture


def _split_into(views: str) -> str:
    return f"A multi-view video shows that a robot {{task}} The video is split into {views} The robot {{task}}"


_PUBLISHED = {
    "droid": Mosaic(
        {"left exterior": Tile(1, 0), "right exterior": Tile(1, 1), "wrist": Tile(0, 0, 2)},
        _split_into(
            "three views: The top view shows the camera view from the robot's wrist, the bottom-left view shows the "
            "camera view from the left exterior camera, and the bottom-right view shows the camera view from the right "
            "exterior camera. During training, one of the two bottom exterior views may be a black screen "
            "(dropped view)."
        ),
    ),
    "libero": Mosaic(
        {"exterior": Tile(0, 0), "wrist": Tile(0, 1)},
        _split_into(
            "two horizontal views: the left view shows the exterior camera and the right view shows the wrist camera."
        ),
    ),
    "agibot": Mosaic(
        {"head": Tile(0, 0), "left hand": Tile(1, 0), "right hand": Tile(0, 1)},
        _split_into(
            "four views: The top-left view shows the camera view from the robot's head, the top-right view shows the "
            "camera view from the right hand, the bottom-left view shows the camera view from the left hand, and the "
            "bottom-right view is a black screen (inactive view)."
        ),
    ),
    "yam": Mosaic(
        {"top": Tile(0, 0), "left": Tile(1, 0), "right": Tile(0, 1)},
        _split_into(
            "four views: The top-left view shows the top camera, the top-right view shows the right camera, the "
            "bottom-left view shows the left camera, and the bottom-right view is a black screen."
        ),
    ),
    "gr1": Mosaic({"head": Tile(0, 0)}, "A single view video shows that a human {task}"),
}


def find_mosaic(name: str, cameras: Sequence[str]) -> Mosaic:
    """`row` is ours, for any other robot: its cameras side by side."""
    if name != "row":
        return _PUBLISHED[name]
    return Mosaic({camera: Tile(0, index) for index, camera in enumerate(cameras)}, "A video shows that a robot {task}")
