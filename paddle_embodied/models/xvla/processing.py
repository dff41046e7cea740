"""From samples to X-VLA's batches. The network attends to text padding and to absent views, so a batch keeps both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.processors import TrainingBatch
from paddle_embodied.core.ranges import Slots
from paddle_embodied.core.sample import Draw, Sample, Transform
from paddle_embodied.core.text import BuiltinTokenizer, Tokenizer
from paddle_embodied.nn.positions import frequencies, sinusoid

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
BART_PADDING, BUILTIN_PADDING = 1, 0


def spread_time(draw: Draw) -> float:
    """The samples of a global batch get evenly spaced times, with one random offset for each step."""
    return (draw.step_rng("time").random() + draw.place / draw.batch_size) % (1 - 1e-5)


def time_code(time: np.ndarray, width: int) -> np.ndarray:
    return sinusoid(time, frequencies(width // 2, 100), cos_first=True)


def standardised(frames: Sequence[np.ndarray], side: int) -> np.ndarray:
    """Frames [H, W, 3], less ImageNet's mean and over its deviation. Zeros pad a smaller one at the top and left."""
    mean, std = 255 * np.array([IMAGENET_MEAN, IMAGENET_STD], np.float32)
    pixels = np.zeros((len(frames), side, side, 3), np.float32)
    for canvas, frame in zip(pixels, frames, strict=True):
        height, width = frame.shape[:2]
        # Whole rows at a time: NumPy is slow to broadcast over three channels.
        rows = (frame.reshape(height, -1) - np.tile(mean, width)) / np.tile(std, width)
        canvas[-height:, -width:] = rows.reshape(frame.shape)
    return pixels


@dataclass(frozen=True)
class PaddedPrompt(Transform):
    tokenizer: Tokenizer
    length: int

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        tokens = self.tokenizer.encode(sample.instruction)
        require(
            len(tokens) <= self.length,
            f"The prompt '{sample.instruction[:60]}' has {len(tokens)} tokens. Shorten it, or train with a larger "
            f"model.text_tokens ({self.length}).",
        )
        padding = BUILTIN_PADDING if isinstance(self.tokenizer, BuiltinTokenizer) else BART_PADDING
        padded = np.array(tokens + [padding] * (self.length - len(tokens)), np.int64)
        return sample.with_extras(tokens=padded, is_padding=padded == padding)


@dataclass(frozen=True)
class XvlaObservations:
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


@dataclass(frozen=True)
class XvlaTargets:
    actions: Any  # [samples, horizon, action width]
    time: Any  # [samples, 1, 1]: the share of noise in the network's input
    time_code: Any  # [samples, horizon, time width]
    term_weights: Mapping[str, Any]  # loss term -> [samples, 1, action width]


XvlaBatch = TrainingBatch[XvlaObservations, XvlaTargets]
