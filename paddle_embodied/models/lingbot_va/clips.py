"""From samples to LingBot-VA's training batches. Clips of any length and size are laid end to end."""

import enum
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.backbones.wan_tokens import (
    TextRows,
    TokenRows,
    grid_positions,
    grid_radians,
    owner_ranges,
    time_features,
)
from paddle_embodied.core.ranges import Ranges, Span, offsets
from paddle_embodied.core.sample import Sample
from paddle_embodied.models.lingbot_va.config import LingBotVAConfig
from paddle_embodied.nn import flow
from paddle_embodied.nn.positions import Angles


def action_positions(frames: int, per_frame: int, first_frame: int = 0) -> np.ndarray:
    """A frame's actions are spread between it and the next, one row and one column outside the picture."""
    times = np.add.outer(first_frame + np.arange(frames), np.arange(1, per_frame + 1) / (per_frame + 1))
    return np.pad(times.reshape(-1, 1), ((0, 0), (0, 2)), constant_values=-1)


@dataclass(frozen=True)
class Noise:
    """For the video or the actions of one clip."""

    levels: np.ndarray  # [frames]
    values: np.ndarray  # [frames, tokens of a frame, width]

    @classmethod
    def draw(cls, rng: np.random.Generator, shape: tuple[int, ...], shift: float, first_index: int = 0) -> Self:
        levels = flow.table(shift)[rng.integers(first_index, flow.TRAIN_STEPS, shape[0])]
        return cls(levels, rng.standard_normal(shape, np.float32))

    def onto(self, data: np.ndarray) -> np.ndarray:
        return flow.noised(data, self.values, self.levels.astype(np.float32)[:, None, None])


@dataclass(frozen=True)
class Clip:
    """A training sample with its random draws."""

    video: np.ndarray  # [frames, tokens of a frame, 4 * latent channels]
    actions: np.ndarray  # [frames, actions of a frame, action channels]
    grid: tuple[int, int]
    used: np.ndarray
    text: np.ndarray
    video_noise: Noise
    action_noise: Noise
    history_noise: Noise | None

    @classmethod
    def draw(cls, sample: Sample, rng: np.random.Generator, config: LingBotVAConfig) -> Self:
        extras, tiling = sample.extras, sample.extras["tiling"]
        video = tiling.to_tokens(extras["views"]).reshape(len(extras["views"][0]), tiling.tokens, -1)
        actions = sample.targets.reshape(len(video), config.actions_per_frame, -1)
        is_noisy, is_empty = rng.random(2) < (config.noisy_history, config.empty_prompts)
        return cls(
            video,
            actions,
            tiling.grid,
            extras["used"],
            extras["no_text" if is_empty else "text"],
            Noise.draw(rng, video.shape, config.video_shift),
            Noise.draw(rng, actions.shape, config.action_shift),
            Noise.draw(rng, video.shape, config.video_shift, flow.TRAIN_STEPS // 2) if is_noisy else None,
        )


@dataclass(frozen=True)
class Modality:
    """The video or the actions of a batch: the noisy tokens of every clip, then the history's."""

    inputs: Any  # [tokens, width]
    time_features: Any  # a row for each frame
    target: Any  # [noisy tokens, width]
    weights: Any  # broadcasts to `target`; a clip's add up to its mean bell weight


@dataclass(frozen=True)
class TrainingBatch:
    """Tokens are ordered by `_Kind`, and within each kind by clip.

    It holds no `Observation`: training reads whole clips in one pass, and serving streams frames through a cache.
    """

    video: Modality
    actions: Modality
    order: Any  # each token's row in [video, actions]
    layout: TokenRows
    text: Any
    text_rows: TextRows
    counts: Mapping[str, float]


class _Kind(enum.IntEnum):
    """The history is the copy of a clip that later chunks attend to."""

    NOISY_VIDEO = 0
    NOISY_ACTIONS = 1
    VIDEO_HISTORY = 2
    ACTION_HISTORY = 3


# Video and actions are embedded apart, so their inputs and time rows have an order of their own.
_VIDEO_KINDS = (_Kind.NOISY_VIDEO, _Kind.VIDEO_HISTORY)
_ACTION_KINDS = (_Kind.NOISY_ACTIONS, _Kind.ACTION_HISTORY)


@dataclass(frozen=True)
class _Segment:
    """One clip's tokens of one kind."""

    clip: int
    inputs: np.ndarray  # [frames, tokens of a frame, width]
    levels: np.ndarray
    positions: np.ndarray

    @property
    def tokens(self) -> int:
        return len(self.positions)


def _segments(index: int, clip: Clip, chunk: int) -> list[_Segment]:
    """One for each `_Kind`."""
    frames, per_frame, _ = clip.actions.shape
    in_video, in_actions = grid_positions(frames, *clip.grid), action_positions(frames, per_frame)
    history, history_levels = clip.video, np.zeros(frames)
    if clip.history_noise is not None:
        history, history_levels = clip.history_noise.onto(clip.video), clip.history_noise.levels
    read = (frames - 1) // chunk * chunk  # nothing comes after the last chunk's actions, so nothing reads them
    return [
        _Segment(index, clip.video_noise.onto(clip.video), clip.video_noise.levels, in_video),
        _Segment(index, clip.action_noise.onto(clip.actions) * clip.used, clip.action_noise.levels, in_actions),
        _Segment(index, history, history_levels, in_video),
        _Segment(index, clip.actions[:read], np.zeros(read), in_actions[: read * per_frame]),
    ]


def _spans(segments: Sequence[_Segment], starts: Sequence[int], chunk: int, window: int) -> Iterator[Span]:
    """One clip's attention. `starts` says where each of its segments begins in the batch.

    Video and actions take turns: chunk c's video is turn 2c, and its actions are turn 2c + 1. A token sees the tokens
    of its own kind and turn, and the history of the `window` turns before.
    """

    def tokens(kind: _Kind, first_chunk: int, end_chunk: int) -> tuple[int, int]:
        frames, per_frame, _ = segments[kind].inputs.shape
        first, end = (min(frames, max(0, index) * chunk) for index in (first_chunk, end_chunk))
        return starts[kind] + per_frame * first, starts[kind] + per_frame * end

    # Listed by turn, so that each key is seen by one run of spans, which an accelerator's mask can express.
    for index in range(math.ceil(len(segments[_Kind.NOISY_VIDEO].inputs) / chunk)):
        for kind in (*_VIDEO_KINDS, *_ACTION_KINDS):
            own = tokens(kind, index, index + 1)
            turn = 2 * index + (1 if kind in _ACTION_KINDS else 0)
            yield Span(*own, *own)
            yield Span(*own, *tokens(_Kind.VIDEO_HISTORY, (turn - window + 1) // 2, (turn + 1) // 2))
            yield Span(*own, *tokens(_Kind.ACTION_HISTORY, (turn - window) // 2, turn // 2))


def _rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])


def _modality(
    segments: Sequence[_Segment], noisy: Sequence[tuple[np.ndarray, Noise, np.ndarray]], shift: float, time_width: int
) -> Modality:
    """`noisy` has each clip's data, its noise and the mask of its channels."""
    weights = []
    for data, noise, used in noisy:
        cells = data.size * used.mean()
        weights.append(np.outer(flow.bell_weight(noise.levels, shift).repeat(data.shape[1]), used / cells))
    return Modality(
        _rows([segment.inputs for segment in segments]),
        time_features(np.concatenate([segment.levels for segment in segments]), time_width),
        _rows([noise.values - data for data, noise, _ in noisy]),
        np.concatenate(weights).astype(np.float32),
    )


def training_batch(clips: Sequence[Clip], chunk: int, window: int, config: LingBotVAConfig) -> TrainingBatch:
    """Each clip counts the same in the loss, however long it is, as in the authors' batches of one."""
    by_clip = [_segments(index, clip, chunk) for index, clip in enumerate(clips)]

    def of_kinds(kinds: Iterable[_Kind]) -> list[_Segment]:
        return [own[kind] for kind in kinds for own in by_clip]

    segments, video, actions = of_kinds(_Kind), of_kinds(_VIDEO_KINDS), of_kinds(_ACTION_KINDS)
    starts = offsets(segment.tokens for segment in segments)
    kind_starts = starts[:: len(clips)]
    places = [np.arange(kind_starts[kind], kind_starts[kind + 1]) for kind in _VIDEO_KINDS + _ACTION_KINDS]
    order = np.argsort(np.concatenate(places))
    frame_lengths = [segment.inputs.shape[1] for segment in video + actions for _ in segment.levels]
    spans = [span for i, own in enumerate(by_clip) for span in _spans(own, starts[i :: len(clips)], chunk, window)]
    text_rows = TextRows.of([len(clip.text) for clip in clips], config.max_text_tokens)
    layout = TokenRows(
        np.repeat(np.arange(len(frame_lengths), dtype=np.int32), frame_lengths)[order],
        Angles.of(grid_radians(np.concatenate([segment.positions for segment in segments]), config.dit.head_size)),
        Ranges(spans),
        owner_ranges(((segment.tokens, segment.clip) for segment in segments), text_rows.key_lengths),
    )
    noisy_video = [(clip.video, clip.video_noise, np.ones(1)) for clip in clips]
    noisy_actions = [(clip.actions, clip.action_noise, clip.used) for clip in clips]
    return TrainingBatch(
        _modality(video, noisy_video, config.video_shift, config.dit.time_width),
        _modality(actions, noisy_actions, config.action_shift, config.dit.time_width),
        order,
        layout,
        np.concatenate([clip.text for clip in clips]),
        text_rows,
        dict.fromkeys(("video", "action"), float(len(clips))),
    )
