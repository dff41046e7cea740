"""Lays clips of any length and resolution end to end.

The text stream holds each distinct caption once. The generator holds all video tokens, then all action tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from paddle_embodied.backbones.qwen3_inputs import rotary_angles
from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE
from paddle_embodied.core.processors import TrainingBatch
from paddle_embodied.core.ranges import Ranges, Slots, offsets
from paddle_embodied.models.cosmos3.config import Cosmos3Config
from paddle_embodied.nn.flow import noised
from paddle_embodied.nn.positions import Angles, frequencies, sinusoid

PATCH = 2  # latent cells along a video token's side
TIME_WIDTH = 256
BASE_FPS = 24  # at this rate a latent frame is one position long
TEXT_GAP = 15_000  # positions between a caption and its clip


class Clip(NamedTuple):
    """One sample. When serving, all but the first latent frame and the state row are zeros."""

    latents: np.ndarray  # [frames, rows, columns, channels]
    actions: np.ndarray  # [rows, width]; the state comes first if `has_state`
    has_state: bool
    action_dim: int
    domain: int
    fps: float

    @property
    def grid(self) -> tuple[int, int, int]:
        """Frames, rows and columns of video tokens."""
        frames, rows, columns, _ = self.latents.shape
        return frames, -(-rows // PATCH), -(-columns // PATCH)

    def video_mask(self) -> np.ndarray:
        """As tokens: 1 where a value is generated, and 0 in the first frame and in padding."""
        mask = np.ones_like(self.latents)
        mask[0] = 0
        return to_tokens(mask)

    def action_mask(self) -> np.ndarray:
        """1 where a value is generated, and 0 in the state row and in padding."""
        mask = np.zeros_like(self.actions)
        mask[int(self.has_state) :, : self.action_dim] = 1
        return mask

    def positions(self, text_tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """Time, row and column of the video tokens and of the action tokens.

        They are computed in float32, as upstream, because the weights were trained with that rounding.
        """
        start = np.float32(text_tokens + TEXT_GAP)
        frame = np.float32(BASE_FPS / TIME_STRIDE) * np.float32(TIME_STRIDE / self.fps)
        video = np.indices(self.grid, np.float32).reshape(3, -1).T
        video[:, 0] = start + video[:, 0] * frame
        actions = np.zeros((len(self.actions), 3), np.float32)
        steps = np.arange(len(actions), dtype=np.float32) + (not self.has_state)
        actions[:, 0] = start + steps * (frame / TIME_STRIDE)
        return video, actions


def to_tokens(latents: np.ndarray) -> np.ndarray:
    """One row a patch, ordered (row, column, channel). Odd sides are filled out with zeros."""
    frames, rows, columns, channels = latents.shape
    even = np.pad(latents, ((0, 0), (0, -rows % PATCH), (0, -columns % PATCH), (0, 0)))
    patches = even.reshape(frames, -1, PATCH, even.shape[2] // PATCH, PATCH, channels).swapaxes(2, 3)
    return patches.reshape(-1, PATCH * PATCH * channels)


def from_tokens(tokens: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    frames, rows, columns, channels = shape
    across = -(-columns // PATCH)
    patches = tokens.reshape(frames, -1, across, PATCH, PATCH, channels).swapaxes(2, 3)
    return patches.reshape(frames, -1, across * PATCH, channels)[:, :rows, :columns]


def time_features(sigmas: np.ndarray) -> np.ndarray:
    return sinusoid(sigmas, frequencies(TIME_WIDTH // 2, 10_000), cos_first=True)


@dataclass(frozen=True)
class Captions:
    """The text, and all that depends on it: the generator's positions start after it, and its keys follow it."""

    tokens: Any
    text_angles: Angles
    text_ranges: Ranges
    angles: Angles
    ranges: Ranges  # over the keys [text, video, actions]

    @classmethod
    def of(cls, texts: Sequence[np.ndarray], clips: Sequence[Clip], config: Cosmos3Config) -> Self:
        captions = [tuple(text.tolist()) for text in texts]
        distinct = list(dict.fromkeys(captions))
        lengths = [len(caption) for caption in distinct]
        by_clip = [clip.positions(len(text)) for clip, text in zip(clips, texts, strict=True)]
        runs = [video for video, _ in by_clip] + [actions for _, actions in by_clip]
        text_starts, run_starts = offsets(lengths), offsets(map(len, runs))
        all_text = text_starts[-1]
        spans = []
        for index, caption in enumerate(captions):
            # A clip's video and actions see its own caption, video and actions.
            queries = [(run_starts[run], run_starts[run + 1]) for run in (index, len(clips) + index)]
            place = distinct.index(caption)
            keys = [(text_starts[place], text_starts[place + 1])]
            keys += [(all_text + start, all_text + end) for start, end in queries]
            spans += [(*query, *key) for query in queries for key in keys]
        return cls(
            np.concatenate(distinct).astype(np.int64),
            rotary_angles(np.concatenate([np.arange(length) for length in lengths]), config.language),
            Ranges.blocks(lengths, causal=True),
            rotary_angles(np.concatenate(runs), config.language),
            Ranges(spans),
        )


@dataclass(frozen=True)
class Stream:
    """The video tokens or the action tokens of a batch. Both arrays are [tokens, width]."""

    given: Any  # the first frame or the state, and 0 elsewhere
    mask: Any  # 1 where a value is generated

    @classmethod
    def of(cls, values: Sequence[np.ndarray], masks: Sequence[np.ndarray]) -> Self:
        mask = _joined(masks)
        return cls(_joined(values) * (1 - mask), mask)


@dataclass(frozen=True)
class PackedClips:
    """What training and serving both know of their clips."""

    captions: Captions
    video: Stream
    actions: Stream
    domains: Slots
    time_rows: Any  # for each token of the generator: its sample, or the number of samples if it is given
    latent_shapes: tuple[tuple[int, ...], ...]
    action_rows: tuple[int, ...]

    @classmethod
    def of(cls, clips: Sequence[Clip], texts: Sequence[np.ndarray], config: Cosmos3Config) -> Self:
        video_masks, action_masks = [clip.video_mask() for clip in clips], [clip.action_mask() for clip in clips]
        time_rows = [
            np.where(mask.any(axis=1), sample, len(clips))
            for masks in (video_masks, action_masks)
            for sample, mask in enumerate(masks)
        ]
        action_rows = tuple(len(clip.actions) for clip in clips)
        return cls(
            Captions.of(texts, clips, config),
            Stream.of([to_tokens(clip.latents) for clip in clips], video_masks),
            Stream.of([clip.actions for clip in clips], action_masks),
            Slots([clip.domain for clip in clips], action_rows),
            np.concatenate(time_rows),
            tuple(clip.latents.shape for clip in clips),
            action_rows,
        )


class Noise(NamedTuple):
    """For one clip: shaped like its latents, and like its actions."""

    video: np.ndarray
    actions: np.ndarray

    @classmethod
    def draw(cls, clip: Clip, rng: np.random.Generator) -> Self:
        video = rng.standard_normal(clip.latents.shape, np.float32)
        return cls(video, rng.standard_normal(clip.actions.shape, np.float32))


@dataclass(frozen=True)
class Observations:
    clips: PackedClips
    empty_captions: Captions | None  # for guidance
    noise: Any  # [samples, horizon, padded width]
    video_noise: Any  # [samples, frames, rows, columns, channels]. A smaller picture uses the top left part

    @classmethod
    def of(cls, clips: PackedClips, empty_captions: Captions | None, noises: Sequence[Noise], horizon: int) -> Self:
        video = np.zeros((len(noises), *np.max(clips.latent_shapes, axis=0)), np.float32)
        for sample, noise in enumerate(noises):
            video[sample, :, : noise.video.shape[1], : noise.video.shape[2]] = noise.video
        return cls(clips, empty_captions, np.stack([noise.actions[-horizon:] for noise in noises]), video)


def action_tokens(clips: PackedClips, chunks: np.ndarray) -> np.ndarray:
    """[samples, horizon, width] laid out like the action tokens, with zeros in the rows of the state."""
    state_rows = [rows - chunks.shape[1] for rows in clips.action_rows]
    return _joined([np.pad(chunk, ((rows, 0), (0, 0))) for chunk, rows in zip(chunks, state_rows, strict=True)])


def noise_tokens(clips: PackedClips, video_noise: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two noises of `Observations`, laid out like the video tokens and the action tokens."""
    video = [
        to_tokens(video_noise[i, :, :rows, :columns]) for i, (_, rows, columns, _) in enumerate(clips.latent_shapes)
    ]
    return _joined(video), action_tokens(clips, noise)


@dataclass(frozen=True)
class StreamTargets:
    """For the video tokens or the action tokens. All are [tokens, width]."""

    noisy: Any
    velocity: Any
    weights: Any  # 0 where a value is given or is padding


@dataclass(frozen=True)
class Targets:
    video: StreamTargets
    actions: StreamTargets
    time_features: Any  # [samples, TIME_WIDTH]


def training_batch(
    clips: Sequence[Clip],
    texts: Sequence[np.ndarray],
    noises: Sequence[Noise],
    sigmas: Sequence[float],
    config: Cosmos3Config,
) -> TrainingBatch[PackedClips, Targets]:
    """Each loss term is a mean over a sample's values. The given ones count in that mean, with an error of 0."""
    packed = PackedClips.of(clips, texts, config)
    video = _stream_targets(
        [to_tokens(clip.latents) for clip in clips],
        [to_tokens(noise.video) for noise in noises],
        packed.video.mask,
        sigmas,
        [config.video_loss_weight / clip.latents.size for clip in clips],
    )
    actions = _stream_targets(
        [clip.actions for clip in clips],
        [noise.actions for noise in noises],
        packed.actions.mask,
        sigmas,
        [config.action_loss_weight / (len(clip.actions) * clip.action_dim) for clip in clips],
    )
    targets = Targets(video, actions, time_features(np.array(sigmas, np.float32)))
    return TrainingBatch(packed, targets, {"video": len(clips), "action": len(clips)})


def _stream_targets(
    values: Sequence[np.ndarray],
    noises: Sequence[np.ndarray],
    mask: np.ndarray,
    sigmas: Sequence[float],
    weights: Sequence[float],
) -> StreamTargets:
    """`mask` covers the whole batch. The other arguments have an entry for each sample."""
    data, noise, lengths = _joined(values), _joined(noises), [len(tokens) for tokens in values]
    sigma, weight = (np.array(numbers, np.float32).repeat(lengths)[:, None] for numbers in (sigmas, weights))
    return StreamTargets(noised(data, noise, sigma * mask), noise - data, weight * mask)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays, dtype=np.float32)
