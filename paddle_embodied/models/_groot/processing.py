"""From a raw sample to GR00T's batch: views, the prompt, and where each token lies. No text is padded."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import cv2
import numpy as np

from paddle_embodied.backbones.patch_grids import Splice
from paddle_embodied.core.errors import require
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.slots import Slots
from paddle_embodied.core.text import BuiltinTokenizer, Tokenizer
from paddle_embodied.models._groot.config import GrootConfig
from paddle_embodied.nn.positions import Angles, frequencies, sinusoid
from paddle_embodied.transforms.images import pad_centred
from paddle_embodied.transforms.vectors import pad_columns

TIME_BUCKETS = 1000
TIME_WIDTH = 256
MAX_ASPECT_RATIO = 8
IMAGE = -1  # stands for an image token among a prompt's ids
_MARKER = re.compile(r"<\|(\w+)\|>")

# The instruction and each view's number of tokens, to runs of text and of token ids.
Template = Callable[[str, Sequence[int]], Sequence[str | list[int]]]


def with_short_side(size: Sequence[int], edge: int) -> tuple[int, int]:
    scale = edge / min(size)
    return round(size[0] * scale), round(size[1] * scale)


@dataclass(frozen=True)
class PrepareViews(Transform):
    """Short side to the edge, crop, short side to the edge again, then sides to whole tokens.

    Every step rounds to 8 bits, as it did for the published weights.
    """

    config: GrootConfig
    token_side: int
    last_resize: Callable[[np.ndarray, int, int], np.ndarray]

    def _to_edge(self, frame: np.ndarray) -> np.ndarray:
        size = with_short_side(frame.shape[:2], self.config.image_edge)
        return frame if size == frame.shape[:2] else cv2.resize(frame, size[::-1], interpolation=cv2.INTER_AREA)

    def _prepared(self, camera: str, frames: np.ndarray, place: np.ndarray | None) -> np.ndarray:
        short, long = sorted(frames.shape[1:3])
        require(long <= MAX_ASPECT_RATIO * short, f"'{camera}' has one side over {MAX_ASPECT_RATIO} times the other.")
        frames = frames[-1:] if frames.dtype == np.uint8 else np.rint(frames[-1:]).astype(np.uint8)
        frame = self._to_edge((pad_centred(frames, long, long) if self.config.pad_to_square else frames)[0])
        sides = np.array(frame.shape[:2])
        kept = np.maximum(1, (sides * self.config.crop_fraction).astype(int))
        top, left = (sides - kept) // 2 if place is None else np.rint((sides - kept) * place).astype(int)
        frame = self._to_edge(frame[top : top + kept[0], left : left + kept[1]])
        height, width = (max(1, round(side / self.token_side)) * self.token_side for side in frame.shape[:2])
        return self.last_resize(frame, height, width)[None]

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        place = None if rng is None else rng.random(2)
        return sample.replace(images={name: self._prepared(name, view, place) for name, view in sample.images.items()})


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
        if isinstance(self.tokenizer, BuiltinTokenizer):  # which would spell a marker out sign by sign
            piece = _MARKER.sub(lambda marker: f" {marker[1].replace('_', '')} ", piece)
        return self.tokenizer.encode(piece, special_tokens=False)

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        text = sample.instruction or self.config.default_instruction
        if self.config.formalize_language:
            text = re.sub(r"[^\w\s]", "", text.lower())
        pieces = self.template(text, [rows * columns for rows, columns in token_grids(sample, self.token_side)])
        return sample.with_extras(tokens=np.array([token for piece in pieces for token in self._ids(piece)]))


@dataclass(frozen=True)
class PadChunk(Transform):
    """Zeros from the robot's `real` steps and columns up to the model's. `action_valid` marks the steps that count."""

    real: tuple[int, int]
    padded: tuple[int, int]
    state_width: int
    mask_past_end: bool

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        state = np.zeros((1, 0), np.float32) if sample.state is None else sample.state
        sample = sample.replace(state=pad_columns(state, self.state_width))
        if sample.actions is None:
            return sample
        steps, columns = self.real
        valid, actions = np.zeros(self.padded[0], bool), np.zeros(self.padded, np.float32)
        valid[:steps] = sample.action_valid if self.mask_past_end else True
        actions[valid, :columns] = sample.actions[valid[:steps]]
        return sample.replace(actions=actions, action_valid=valid)

    def invert(self, actions: np.ndarray, seen: Sample) -> np.ndarray:
        return actions[: self.real[0], : self.real[1]]


@dataclass(frozen=True)
class Time:
    """Each sample's time bucket, encoded as the transformer and as the action encoder want it."""

    for_blocks: Any
    for_actions: Any

    @classmethod
    def of(cls, buckets: np.ndarray, width: int) -> Self:
        half = TIME_WIDTH // 2
        rates = 10_000.0 ** (-np.arange(half) / (half - 1))
        return cls(sinusoid(buckets, rates, cos_first=True), sinusoid(buckets, frequencies(width // 2, 10_000.0)))


@dataclass(frozen=True)
class HeadLayout:
    """The head's tokens are each sample's state, then its actions."""

    prompt_ranges: Ranges  # each prompt sees all of itself
    text_rows: Any  # of the prompts
    image_rows: Any
    text_ranges: Ranges  # the head's tokens over those rows
    image_ranges: Ranges
    own_ranges: Ranges
    order: Any  # for each token, its row of [states, actions]
    owners: Any  # the sample of each token
    state_slots: Slots
    action_slots: Slots
    action_steps: Any  # the place of each action in its chunk
    action_owners: Any
    read_rows: Any  # the tokens whose output is wanted
    read_owners: Any
    read_slots: Slots

    @classmethod
    def of(cls, is_image: Sequence[np.ndarray], slots: Sequence[int], read: np.ndarray) -> Self:
        """`is_image` marks each prompt's tokens, and `read` [samples, horizon] the actions to decode."""
        (count, horizon), marks = read.shape, np.concatenate(is_image)
        samples, lengths = np.arange(count, dtype=np.int32), [1 + horizon] * count
        actions = np.arange(count * horizon).reshape(count, horizon)
        return cls(
            prompt_ranges=Ranges.blocks([len(prompt) for prompt in is_image]),
            text_rows=np.flatnonzero(~marks),
            image_rows=np.flatnonzero(marks),
            text_ranges=Ranges.blocks(lengths, [int((~prompt).sum()) for prompt in is_image]),
            image_ranges=Ranges.blocks(lengths, [int(prompt.sum()) for prompt in is_image]),
            own_ranges=Ranges.blocks(lengths),
            order=np.column_stack([samples, count + actions]).ravel(),
            owners=np.repeat(samples, 1 + horizon),
            state_slots=Slots(slots),
            action_slots=Slots(slots, horizon),
            action_steps=actions.ravel() % horizon,
            action_owners=np.repeat(samples, horizon),
            read_rows=(actions + samples[:, None] + 1)[read],
            read_owners=np.repeat(samples, read.sum(1)),
            read_slots=Slots(slots, read.sum(1)),
        )


@dataclass(frozen=True)
class StateDraws:
    """How training disturbs each sample's state. None where the config asks for nothing."""

    kept: Any = None  # [samples, 1]: 0 zeroes the state
    token_kept: Any = None  # [samples, 1]: 0 hides its token
    noise: Any = None  # [samples, head width]

    @classmethod
    def of(cls, rngs: Sequence[np.random.Generator], config: GrootConfig) -> Self:
        def kept(chance: float) -> np.ndarray | None:
            return np.array([[rng.random() >= chance] for rng in rngs], np.float32) if chance else None

        noise = None
        if config.state_noise:
            noise = config.state_noise * np.stack([rng.standard_normal(config.head.width, np.float32) for rng in rngs])
        return cls(kept(config.state_dropout), kept(config.state_token_dropout), noise)


@dataclass(frozen=True)
class GrootBatch:
    images: Any  # what the family's vision tower takes
    splice: Splice
    angles: Angles
    causal_ranges: Ranges
    head: HeadLayout
    state: Any  # [samples, state width]
    noisy: Any  # [samples * horizon, action width]; pure noise when sampling
    state_draws: StateDraws = field(default_factory=StateDraws)
    time: Time | None = None
    target: Any = None  # the velocity on the rows that are read
    weights: Any = None  # 1 on their real columns
    counts: Mapping[str, float] = field(default_factory=dict)
