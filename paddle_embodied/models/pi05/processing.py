"""From samples to π0.5's batch. Absent cameras and text padding never enter it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_embodied.backbones.siglip_clips import Clips
from paddle_embodied.core.ranges import Ranges, offsets
from paddle_embodied.core.sample import Robot, Sample
from paddle_embodied.models._text.transcripts import TokenTargets, answer_targets, attention_spans
from paddle_embodied.models.pi05.config import PiConfig
from paddle_embodied.nn.positions import Angles, time_features
from paddle_embodied.transforms.images import compact, patchify


def time_table(time: np.ndarray, config: PiConfig) -> np.ndarray:
    """The features of each sample's time. With trained chunking, a last row at time 0 serves the given actions."""
    if config.rtc.max_delay:
        time = np.append(time, np.float32(0))
    return time_features(time, config.expert_width)


def time_rows(clean_steps: Sequence[int], horizon: int) -> np.ndarray:
    """Each action token's row of the time table, when each sample's first `clean_steps` actions are given."""
    is_clean = np.arange(horizon) < np.array(clean_steps)[:, None]
    return np.where(is_clean, len(clean_steps), np.arange(len(clean_steps))[:, None]).astype(np.int32).ravel()


@dataclass(frozen=True)
class Pi05Observations:
    """The prefix holds each sample's image tokens, any remembered states, then its text.

    The suffix holds each chunk's action tokens. In π0, a token of the state comes before them.
    """

    patches: Any  # [image tokens, 3 * patch * patch], or None if the batch has no image
    patch_positions: Any
    image_ranges: Ranges | Clips
    tokens: Any  # [text tokens]
    prefix_order: Any  # rows of [all image tokens, all text tokens, all remembered states], sample by sample
    prefix_angles: Angles
    prefix_ranges: Ranges
    suffix_owners: Any  # each action token's row of the time table, which is its sample's unless it is given
    suffix_angles: Angles
    suffix_ranges: Ranges  # over the keys [prefix, suffix]
    noise: Any  # [samples, horizon, action width]
    state: Any = None  # only π0's: [samples, state width]
    remembered_states: Any = None  # [tokens, padded width]


@dataclass(frozen=True)
class FlowTargets:
    actions: Any  # [samples, horizon, action width]
    weights: Any  # the same shape: 1 on real steps and dimensions
    time: Any  # [samples, horizon, 1]: how much noise is mixed into the actions
    time_features: Any  # the time table


@dataclass(frozen=True)
class Pi05Targets:
    flow: FlowTargets | None  # None if the batch has only text
    tokens: dict[str, TokenTargets]  # by loss term


def _pixels(samples: Sequence[Sample], config: PiConfig) -> np.ndarray:
    """Every sample's frames as `compact` gives them, each in the middle of a square."""
    side = config.vision.image_size
    frames = [frame for sample in samples for view in sample.images.values() for frame in view]
    squares = np.full((len(frames), side, side, 3), 127.5 * (config.image_border + 1), np.float32)
    for square, frame in zip(squares, frames, strict=True):
        height, width = frame.shape[:2]
        top, left = (side - height) // 2, (side - width) // 2
        square[top : top + height, left : left + width] = frame
    return compact([squares])[0]


def _language_tokens(sample: Sample) -> list[int]:
    return [*sample.extras["tokens"], *sample.extras.get("action_tokens", ())]


def _remembered(sample: Sample) -> Sequence[np.ndarray]:
    return sample.extras.get("remembered_states", ())


def _before_text(sample: Sample, config: PiConfig) -> int:
    return len(sample.images) * config.vision.tokens + len(_remembered(sample))


def prefix_starts(samples: Sequence[Sample], config: PiConfig) -> list[int]:
    return offsets(_before_text(sample, config) + len(_language_tokens(sample)) for sample in samples)


def _is_causal(sample: Sample, length: int) -> np.ndarray:
    """Answers and action tokens are, and they end the sequence's text."""
    extras, marks = sample.extras, np.zeros(length, bool)
    learnt = [*extras.get("is_answer", ()), *[True] * len(extras.get("action_tokens", ()))]
    marks[length - len(learnt) :] = learnt
    return marks


def observations_of(
    samples: Sequence[Sample], noise: np.ndarray, config: PiConfig, acting: Sequence[int]
) -> Pi05Observations:
    per_image, horizon, head_size = config.vision.tokens, config.action_horizon, config.language.head_size
    texts = [_language_tokens(sample) for sample in samples]
    image_starts = offsets(len(sample.images) * per_image for sample in samples)
    text_starts, starts = offsets(map(len, texts)), prefix_starts(samples, config)
    lengths, image_tokens = np.diff(starts).tolist(), image_starts[-1]
    state_starts = offsets(len(_remembered(sample)) for sample in samples)
    clips = [len(view) for sample in samples for view in sample.images.values()]
    has_clips = clips and config.mixes_frames_every
    order, prefix_spans = [], []
    for i, sample in enumerate(samples):
        order.append(np.arange(image_starts[i], image_starts[i + 1]))
        order.append(image_tokens + text_starts[-1] + np.arange(state_starts[i], state_starts[i + 1]))
        order.append(image_tokens + np.arange(text_starts[i], text_starts[i + 1]))
        prefix_spans += attention_spans(_is_causal(sample, lengths[i]), starts[i])
    suffix_spans, per_chunk = [], config.state_tokens + horizon
    suffix_positions: list[int] = []
    for chunk, i in enumerate(acting):
        # A chunk's tokens see each other and their prefix, as if that had no FAST tokens.
        seen = lengths[i] - len(samples[i].extras.get("action_tokens", ()))
        first, last = chunk * per_chunk, (chunk + 1) * per_chunk
        actions = first + config.state_tokens
        for start, end in ((first, actions), (actions, last)):  # the state does not see the actions
            suffix_spans.append((start, end, starts[i], starts[i] + seen))
            suffix_spans.append((start, end, starts[-1] + first, starts[-1] + end))
        suffix_positions += range(seen, seen + per_chunk)
    return Pi05Observations(
        patches=patchify(_pixels(samples, config), config.vision.patch) if image_tokens else None,
        patch_positions=np.tile(np.arange(per_image), sum(clips)),
        image_ranges=Clips.of(clips, config.vision) if has_clips else Ranges.blocks([per_image] * len(clips)),
        tokens=np.concatenate(texts),
        prefix_order=np.concatenate(order),
        prefix_angles=Angles.at(np.concatenate([np.arange(length) for length in lengths]), head_size),
        prefix_ranges=Ranges(prefix_spans),
        suffix_owners=np.repeat(np.arange(len(acting), dtype=np.int32), horizon),
        suffix_angles=Angles.at(np.array(suffix_positions), head_size),
        suffix_ranges=Ranges(suffix_spans),
        noise=noise,
        remembered_states=np.stack([row for sample in samples for row in _remembered(sample)])
        if state_starts[-1]
        else None,
    )


def token_targets(samples: Sequence[Sample], config: PiConfig) -> dict[str, tuple[TokenTargets, float]]:
    """The token losses that the batch has, with their counts. Text is a mean over tokens, and FAST one over samples."""
    starts = prefix_starts(samples, config)
    text_starts = [starts[i] + _before_text(sample, config) for i, sample in enumerate(samples)]
    found: dict[str, tuple[TokenTargets, float]] = {}
    if text := answer_targets((sample.extras for sample in samples), text_starts, config.text.weight):
        found["text"] = text, float(len(text.rows))
    pieces = []
    for sample, end in zip(samples, starts[1:], strict=True):
        if count := sample.extras.get("action_codes"):
            codes = np.array(sample.extras["action_tokens"][-count:])
            pieces.append((np.arange(end - count, end), codes, config.fast.weight / count))
    if fast := TokenTargets.of(pieces):
        found["fast"] = fast, float(len(pieces))
    return found


def flow_targets(
    samples: Sequence[Sample],
    time: np.ndarray,
    clean_steps: Sequence[int],
    robots: Mapping[str, Robot],
    config: PiConfig,
) -> FlowTargets:
    """Each sample's first `clean_steps` actions are given to the network free of noise, and left out of the loss."""
    actions = np.stack([sample.targets for sample in samples])
    weights = np.zeros(actions.shape, np.float32)
    time_by_step = np.repeat(time[:, None, None], config.action_horizon, axis=1)
    for index, (sample, clean) in enumerate(zip(samples, clean_steps, strict=True)):
        weights[index, sample.action_valid, : robots[sample.embodiment].action_dim] = 1
        weights[index, :clean] = time_by_step[index, :clean] = 0
    return FlowTargets(actions, weights, time_by_step, time_table(time, config))
