"""What GR00T sees: views rounded to 8 bits at every step, the prompt, and padded states and actions."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.text import BuiltinTokenizer, Tokenizer
from paddle_embodied.models._groot.config import GrootConfig
from paddle_embodied.transforms.images import pad_centred
from paddle_embodied.transforms.vectors import pad_columns

MAX_ASPECT_RATIO = 8


def with_short_side(size: Sequence[int], edge: int) -> tuple[int, int]:
    scale = edge / min(size)
    return round(size[0] * scale), round(size[1] * scale)


def in_whole_tokens(size: Sequence[int], token_side: int, min_pixels: int) -> tuple[int, int]:
    """The nearest size whose sides are multiples of `token_side`. If that is too small, the first that is not."""
    rows, columns = (max(1, round(side / token_side)) for side in size)
    if rows * columns * token_side**2 < min_pixels:
        growth = math.sqrt(min_pixels / (size[0] * size[1]))
        rows, columns = (math.ceil(side * growth / token_side) for side in size)
    return rows * token_side, columns * token_side


def minimum_in_effect(edge: int, token_side: int, min_pixels: int) -> int:
    """`min_pixels`, or 0 if it enlarges no view whose short side is `edge`."""
    height, width = in_whole_tokens((edge, edge), token_side, 0)
    return min_pixels if height * width < min_pixels else 0


def crop(frame: np.ndarray, size: np.ndarray, place: np.ndarray | None) -> np.ndarray:
    """`place` runs from (0, 0) at the top left to (1, 1) at the bottom right. None is the centre."""
    size = np.maximum(1, size.astype(int))
    spare = frame.shape[:2] - size
    top, left = spare // 2 if place is None else np.rint(spare * place).astype(int)
    return frame[top : top + size[0], left : left + size[1]]


@dataclass(frozen=True)
class PrepareViews(Transform):
    """Resizes the short side to `image_edge`, crops, resizes it again, and rounds both sides to whole tokens.

    Each frame becomes a view of its own: those of every camera at the earliest step, and then the next step's.
    """

    config: GrootConfig
    token_side: int
    last_resize: Callable[[np.ndarray, int, int], np.ndarray]

    def _to_edge(self, frame: np.ndarray) -> np.ndarray:
        size = with_short_side(frame.shape[:2], self.config.image_edge)
        return frame if size == frame.shape[:2] else cv2.resize(frame, size[::-1], interpolation=cv2.INTER_AREA)

    def resize_and_crop(self, frame: np.ndarray, place: np.ndarray | None) -> np.ndarray:
        frame = self._to_edge(frame)
        return self._to_edge(crop(frame, np.floor(np.array(frame.shape[:2]) * self.config.crop_fraction), place))

    def _prepared(self, camera: str, frame: np.ndarray, place: np.ndarray | None) -> np.ndarray:
        short, long = sorted(frame.shape[:2])
        require(long <= MAX_ASPECT_RATIO * short, f"'{camera}' has one side over {MAX_ASPECT_RATIO} times the other.")
        frame = frame if frame.dtype == np.uint8 else np.rint(frame).astype(np.uint8)
        if self.config.pad_to_square:
            (frame,) = pad_centred(frame[None], long, long)
        frame = self.resize_and_crop(frame, place)
        height, width = in_whole_tokens(frame.shape[:2], self.token_side, self.config.min_image_pixels)
        return self.last_resize(frame, height, width)[None]

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        place = None if rng is None else rng.random(2)
        views = {
            f"{camera}, {age} earlier" if age else camera: self._prepared(camera, frames[-1 - age], place)
            for age in reversed(range(max(map(len, sample.images.values()))))
            for camera, frames in sample.images.items()
        }
        return sample.replace(images=views)


IMAGE = -1  # stands for an image token among a prompt's ids
_MARKER = re.compile(r"<\|(\w+)\|>")

# Takes the instruction and each view's number of tokens. Returns the prompt, as pieces of text and lists of ids.
Template = Callable[[str, Sequence[int]], Sequence[str | list[int]]]


def token_grids(sample: Sample, token_side: int) -> list[tuple[int, int]]:
    return [(view.shape[1] // token_side, view.shape[2] // token_side) for view in sample.images.values()]


@dataclass(frozen=True)
class WritePrompt(Transform):
    tokenizer: Tokenizer
    template: Template
    config: GrootConfig
    token_side: int

    def __post_init__(self) -> None:
        texts = [piece for piece in self.template("", [1]) if isinstance(piece, str)]
        for marker in _MARKER.finditer("".join(texts)):
            require(
                len(self._ids(marker[0])) == 1,
                f"The tokenizer has no token {marker[0]}. Set --tokenizer-path to a Qwen3 tokenizer.",
            )

    def _ids(self, piece: str | list[int]) -> list[int]:
        if not isinstance(piece, str):
            return piece
        if isinstance(self.tokenizer, BuiltinTokenizer):  # it would make a token of each sign in a marker
            piece = _MARKER.sub(lambda marker: f" {marker[1].replace('_', '')} ", piece)
        return self.tokenizer.encode(piece, special_tokens=False)

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        text = sample.instruction or self.config.default_instruction
        if self.config.formalize_language:
            text = re.sub(r"[^\w\s]", "", text.lower())
        pieces = self.template(text, [rows * columns for rows, columns in token_grids(sample, self.token_side)])
        return sample.with_extras(tokens=np.array([token for piece in pieces for token in self._ids(piece)]))


@dataclass(frozen=True)
class PadChunk(Transform):
    """Pads the state and the actions with zeros. Afterwards, `action_valid` marks the steps that the loss counts."""

    real: tuple[int, int]  # the robot's steps and columns
    padded: tuple[int, int]  # the model's
    state_width: int
    mask_past_end: bool

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        state = np.zeros((1, 0), np.float32) if sample.state is None else sample.state
        return sample.replace(state=pad_columns(state, self.state_width))

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        steps, columns = self.real
        valid, actions = np.zeros(self.padded[0], bool), np.zeros(self.padded, np.float32)
        valid[:steps] = sample.action_valid if self.mask_past_end else True
        actions[valid, :columns] = sample.targets[valid[:steps]]
        return sample.replace(actions=actions, action_valid=valid)

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return actions[: self.real[0], : self.real[1]]
