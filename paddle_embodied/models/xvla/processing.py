"""From samples to X-VLA's batch. Its encoder attends to text padding and its head to absent views, so both stay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Draw, Sample, Transform
from paddle_embodied.core.slots import Slots
from paddle_embodied.core.text import BuiltinTokenizer, Tokenizer
from paddle_embodied.nn.positions import frequencies, sinusoid

_IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = 255 * np.array([0.229, 0.224, 0.225], np.float32)
_BART_PADDING, _BUILTIN_PADDING = 1, 0


def spread_time(draw: Draw) -> float:
    """One random number a step, then even spacing over the global batch."""
    return (draw.step_rng("time").random() + draw.place / draw.batch_size) % (1 - 1e-5)


def time_code(time: np.ndarray, width: int) -> np.ndarray:
    return sinusoid(time, frequencies(width // 2, 100), cos_first=True)


def standardised(frames: Sequence[np.ndarray], side: int) -> np.ndarray:
    """Frames [H, W, 3] in ImageNet's units. A smaller one sits at the bottom right, on the mean colour."""
    pixels = np.zeros((len(frames), side, side, 3), np.float32)
    for canvas, frame in zip(pixels, frames, strict=True):
        height, width = frame.shape[:2]
        # Whole rows at a time: NumPy is slow to broadcast over three channels.
        rows = (frame.reshape(height, -1) - np.tile(_IMAGENET_MEAN, width)) / np.tile(_IMAGENET_STD, width)
        canvas[-height:, -width:] = rows.reshape(frame.shape)
    return pixels


@dataclass(frozen=True)
class PaddedPrompt(Transform):
    tokenizer: Tokenizer
    length: int

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        tokens = self.tokenizer.encode(sample.instruction)
        require(
            len(tokens) <= self.length,
            f"The prompt '{sample.instruction[:60]}' has {len(tokens)} tokens. Shorten it, or train with a larger "
            f"model.text_tokens ({self.length}).",
        )
        padding = _BUILTIN_PADDING if isinstance(self.tokenizer, BuiltinTokenizer) else _BART_PADDING
        padded = np.array(tokens + [padding] * (self.length - len(tokens)), np.int64)
        return sample.with_extras(tokens=padded, is_padding=padded == padding)


@dataclass(frozen=True)
class XvlaBatch:
    pixels: Any  # [images, side, side, 3]; only the views that are present
    view_images: Any  # [samples * views]: the image in each camera slot, or the number of images where there is none
    tokens: Any  # [samples, text tokens]
    is_padding: Any  # [samples, text tokens, 1]
    domains: Any  # [samples]
    action_slots: Slots
    feature_slots: tuple[Slots, ...]  # for the encoder's tokens and, if there are any, the other views'
    state: Any  # [samples, horizon, state width], the same at each step; None if no state is used
    continuous: Any  # [action width]: 0 on binary grippers
    noise: Any  # [samples, horizon, action width]
    time: Any  # [samples, 1, 1]
    time_code: Any  # [samples, horizon, time width]
    actions: Any = None  # like `noise`
    term_weights: Mapping[str, Any] = field(default_factory=dict)  # loss term -> [samples, 1, action width]
    counts: Mapping[str, float] = field(default_factory=dict)
