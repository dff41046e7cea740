"""Lays clips of any length and resolution end to end.

The text stream holds each distinct caption once. The generator holds all video tokens, then all action tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from paddle_embodied.backbones.qwen3_layout import rotary_angles
from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE
from paddle_embodied.core.ranges import Ranges, offsets
from paddle_embodied.core.slots import Slots
from paddle_embodied.models.cosmos3.config import Cosmos3Config
from paddle_embodied.nn.flow import noised
from paddle_embodied.nn.positions import Angles, frequencies, sinusoid

PATCH = 2  # latent cells along a video token's side
TIME_WIDTH = 256
_BASE_FPS = 24  # at this rate a latent frame is one position long
_TEXT_GAP = 15_000  # positions between a caption and its clip


class Clip(NamedTuple):
    """One sample. When sampling, only the first latent frame and the state row are real."""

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

    def positions(self, text_tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """Time, row and column of the video tokens and of the action tokens. Float32, whose rounding is learnt."""
        start = np.float32(text_tokens + _TEXT_GAP)
        frame = np.float32(_BASE_FPS / TIME_STRIDE) * np.float32(TIME_STRIDE / self.fps)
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
        keys = [tuple(text.tolist()) for text in texts]
        distinct = list(dict.fromkeys(keys))
        lengths = [len(text) for text in distinct]
        by_clip = [clip.positions(len(text)) for clip, text in zip(clips, texts, strict=True)]
        runs = [video for video, _ in by_clip] + [actions for _, actions in by_clip]
        text_at, run_at = offsets(lengths), offsets(map(len, runs))
        spans = []
        for index, key in enumerate(keys):
            own, place = [run_at[run : run + 2] for run in (index, len(clips) + index)], distinct.index(key)
            seen = [text_at[place : place + 2], *([text_at[-1] + edge for edge in run] for run in own)]
            spans += [(*queries, *keys_seen) for queries in own for keys_seen in seen]
        return cls(
            np.concatenate(distinct).astype(np.int64),
            rotary_angles(np.concatenate([np.arange(length) for length in lengths]), config.language),
            Ranges.blocks(lengths, causal=True),
            rotary_angles(np.concatenate(runs), config.language),
            Ranges(spans),
        )


@dataclass(frozen=True)
class Flow:
    """The video tokens or the action tokens of a batch. All are [tokens, width]."""

    noisy: Any
    target: Any
    weights: Any  # 0 on conditions and padding. The loss is a mean over a sample's cells, conditions included
    free: Any  # 1 where the sampler moves a value
    start: Any  # where the sampler starts: the conditions, and pure noise

    @classmethod
    def of(cls, parts: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray, float, float]]) -> Self:
        """Each part is a sample's data, noise, free cells, noise level and weight for a cell."""
        rows = [
            (noised(data, noise, sigma * free), noise - data, weight * free, free, np.where(free, noise, data))
            for data, noise, free, sigma, weight in parts
        ]
        return cls(*(np.concatenate(column, dtype=np.float32) for column in zip(*rows, strict=True)))


@dataclass(frozen=True)
class Cosmos3Batch:
    captions: Captions
    no_captions: Captions | None  # for guidance
    video: Flow
    actions: Flow
    domains: Slots
    time_features: Any  # [samples, TIME_WIDTH]
    time_rows: Any  # for each token of the generator: its sample, or the number of samples if it is a condition
    latent_shapes: tuple[tuple[int, ...], ...]
    counts: Mapping[str, float] = field(default_factory=dict)


def pack(
    clips: Sequence[Clip],
    texts: Sequence[np.ndarray],
    no_texts: Sequence[np.ndarray] | None,
    noises: Sequence[tuple[np.ndarray, np.ndarray]],
    sigmas: Sequence[float],
    config: Cosmos3Config,
) -> Cosmos3Batch:
    """`noises` are shaped like each clip's latents and actions."""
    video, actions = [], []
    for clip, (video_noise, action_noise), sigma in zip(clips, noises, sigmas, strict=True):
        free_video, free_actions = np.ones_like(clip.latents), np.zeros_like(clip.actions)
        free_video[0], free_actions[int(clip.has_state) :, : clip.action_dim] = 0, 1
        data, noise, free = map(to_tokens, (clip.latents, video_noise, free_video))
        video.append((data, noise, free, sigma, config.video_loss_weight / clip.latents.size))
        cells = len(clip.actions) * clip.action_dim
        actions.append((clip.actions, action_noise, free_actions, sigma, config.action_loss_weight / cells))
    count = len(clips)
    owners = [np.where(part[2].any(axis=1), index % count, count) for index, part in enumerate(video + actions)]
    return Cosmos3Batch(
        Captions.of(texts, clips, config),
        None if no_texts is None else Captions.of(no_texts, clips, config),
        Flow.of(video),
        Flow.of(actions),
        Slots([clip.domain for clip in clips], [len(clip.actions) for clip in clips]),
        time_features(np.array(sigmas, np.float32)),
        np.concatenate(owners),
        tuple(clip.latents.shape for clip in clips),
        {"video": count, "action": count},
    )
