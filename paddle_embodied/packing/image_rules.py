"""How each model sizes an image, and which tokens then stand for it."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.settings import setting
from paddle_embodied.packing.lines import BadRow

MAX_ASPECT_RATIO = 200
_MAX_EDGE = 4096
Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class ImageLimits:
    """Changes to the model folder's settings. Packing and training must agree on them."""

    min_pixels: int | None = setting(None, "HunyuanOCR, Qwen3-VL: smaller images are enlarged to this area.", least=1)
    max_pixels: int | None = setting(None, "HunyuanOCR, Qwen3-VL: larger images are shrunk to this area.", least=1)
    longest_edge: int | None = setting(None, "SmolVLM2: the longer side before an image is cut into tiles.", least=1)

    def refuse(self, model: str, *names: str) -> None:
        for name in names:
            require(getattr(self, name) is None, f"The image limit {name} means nothing to {model}. Leave it out.")


@dataclass(frozen=True)
class ImagePlan:
    sizes: tuple[Size, ...]  # the image is resized to each in turn
    text: str  # replaces the template's image token. Each image token in it is later repeated `run` times
    run: int
    runs: int = 1  # how many image tokens `text` has


@dataclass(frozen=True)
class GridRule:
    """Qwen3-VL: the image keeps its shape, and each square of `merge` patches is a token."""

    token: str
    patch: int
    merge: int
    min_pixels: int
    max_pixels: int

    @classmethod
    def read(cls, settings: Mapping[str, Any], limits: ImageLimits, token: str, usual: tuple[int, int, int]) -> Self:
        """`usual` is the patch size, least area and greatest area to use if the folder states none."""
        limits.refuse("this model", "longest_edge")
        size = settings.get("size") or {}
        least = limits.min_pixels or settings.get("min_pixels") or size.get("shortest_edge") or usual[1]
        most = limits.max_pixels or settings.get("max_pixels") or size.get("longest_edge") or usual[2]
        require(least <= most, f"min_pixels ({least}) is above max_pixels ({most}). Set both.")
        return cls(token, int(settings.get("patch_size", usual[0])), int(settings.get("merge_size", 2)), least, most)

    def cells(self, height: int, width: int) -> Size:
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            raise BadRow(
                f"an image is {width}x{height}, and one side may be at most {MAX_ASPECT_RATIO} times the other"
            )
        cell = self.patch * self.merge
        rows, columns = round(height / cell), round(width / cell)
        if rows * columns * cell**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            return max(1, math.floor(height / shrink / cell)), max(1, math.floor(width / shrink / cell))
        if rows * columns * cell**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            return math.ceil(height * grow / cell), math.ceil(width * grow / cell)
        return rows, columns

    def tokens(self, rows: int, columns: int) -> int:
        return rows * columns

    def plan(self, height: int, width: int) -> ImagePlan:
        (rows, columns), cell = self.cells(height, width), self.patch * self.merge
        return ImagePlan(((rows * cell, columns * cell),), self.token, self.tokens(rows, columns))


@dataclass(frozen=True)
class LinedGridRule(GridRule):
    """HunyuanOCR: a further token ends each row, and `frame` more enclose the image."""

    frame: int = 2

    def tokens(self, rows: int, columns: int) -> int:
        return rows * (columns + 1) + self.frame


def _with_long_side(size: Size, long: int, multiple: int) -> Size:
    """The short side keeps the proportion, cut to a whole number and then raised to a multiple."""
    height, width = size
    ratio = width / height  # the processor's own order of operations, since the result is truncated
    short = int(long / ratio) if width >= height else int(long * ratio)
    short = max(1, math.ceil(short / multiple) * multiple)
    return (short, long) if width >= height else (long, short)


@dataclass(frozen=True)
class TileRule:
    """SmolVLM2: square tiles, row by row, and then the whole image as one more."""

    token: str
    fence: str
    overview: str
    tile: int
    tokens_per_tile: int
    longest_edge: int
    splits: bool

    @classmethod
    def read(cls, settings: Mapping[str, Any], limits: ImageLimits, names: Mapping[str, str]) -> Self:
        limits.refuse("SmolVLM2", "min_pixels", "max_pixels")
        return cls(
            names.get("image_token", "<image>"),
            names.get("fake_image_token", "<fake_token_around_image>"),
            names.get("global_image_token", "<global-img>"),
            int(settings.get("max_image_size", {}).get("longest_edge", 364)),
            int(settings.get("image_seq_len", 169)),
            limits.longest_edge or int(settings.get("size", {}).get("longest_edge", 1456)),
            settings.get("do_image_splitting", True),
        )

    def plan(self, height: int, width: int) -> ImagePlan:
        fitted = _with_long_side((height, width), self.longest_edge, 2)
        if max(fitted) > _MAX_EDGE:
            fitted = _with_long_side(fitted, _MAX_EDGE, 1)
        long = math.ceil(max(fitted) / self.tile) * self.tile
        rows, columns = (math.ceil(side / self.tile) for side in _with_long_side(fitted, long, self.tile))
        whole = f"{self.fence}{self.overview}{self.token}{self.fence}"
        if not self.splits or rows * columns == 1:
            return ImagePlan((fitted, (self.tile, self.tile)), whole, self.tokens_per_tile)
        lines = (
            "".join(f"{self.fence}<row_{row + 1}_col_{column + 1}>{self.token}" for column in range(columns))
            for row in range(rows)
        )
        sizes = (fitted, (rows * self.tile, columns * self.tile))
        return ImagePlan(sizes, "\n".join([*lines, "", whole]), self.tokens_per_tile, rows * columns + 1)


ImageRule = GridRule | TileRule


def read_rule(model: str, settings: Mapping[str, Any], names: Mapping[str, str], limits: ImageLimits) -> ImageRule:
    """`settings` are the processor's, and `names` the tokenizer's special tokens."""
    if not settings.get("do_resize", True):
        raise UserError("The processor has `do_resize: false`, which is not supported. Set it to true.")
    if model == "smolvlm":
        return TileRule.read(settings, limits, names)
    if model == "qwen3_vl":
        return GridRule.read(settings, limits, names.get("image_token", "<|image_pad|>"), (14, 56**2, 28**2 * 1280))
    token = names.get("image_token", "<｜hy_place▁holder▁no▁102｜>")
    rule = LinedGridRule.read(settings, limits, token, (16, 512**2, 2048**2))
    return rule if settings.get("cat_extra_token", True) else dataclasses.replace(rule, frame=0)
