"""GR00T's batches. The tokens of all samples lie end to end, so no prompt is padded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.backbones.patch_grids import Splice
from paddle_embodied.core.ranges import Ranges, Slots
from paddle_embodied.models._groot.config import GrootConfig
from paddle_embodied.nn.positions import Angles, frequencies, sinusoid

TIME_BUCKETS = 1000
TIME_WIDTH = 256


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
class HeadRows:
    """The head's tokens are each sample's state, then its actions."""

    prompt_ranges: Ranges  # each prompt sees all of itself
    text_rows: Any  # where the text tokens are, among all prompts' tokens
    image_rows: Any
    text_ranges: Ranges  # each sample's head tokens attend to its own text tokens
    image_ranges: Ranges
    own_ranges: Ranges
    order: Any  # for each token, its row of [states, actions]
    owners: Any  # the sample of each token
    state_slots: Slots
    action_slots: Slots
    action_steps: Any  # the place of each action in its chunk
    action_owners: Any

    @classmethod
    def of(cls, is_image: Sequence[np.ndarray], slots: Sequence[int], horizon: int) -> Self:
        """`is_image` has an array for each prompt, which marks its image tokens."""
        count, marks = len(slots), np.concatenate(is_image)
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
        )


@dataclass(frozen=True)
class Readout:
    """The action tokens that are decoded: all of them when sampling, and in training those that the loss counts."""

    rows: Any  # among the head's tokens
    owners: Any  # the sample of each
    slots: Slots

    @classmethod
    def of(cls, wanted: np.ndarray, slots: Sequence[int]) -> Self:
        """`wanted` is [samples, horizon]."""
        state_tokens = np.zeros((len(wanted), 1), bool)
        rows, counts = np.flatnonzero(np.hstack([state_tokens, wanted])), wanted.sum(1)
        return cls(rows, np.repeat(np.arange(len(wanted), dtype=np.int32), counts), Slots(slots, counts))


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
class Observations:
    images: Any  # what the family's vision tower takes
    splice: Splice
    angles: Angles
    causal_ranges: Ranges
    head: HeadRows
    readout: Readout
    state: Any  # [samples, state width]
    noise: Any  # [samples, horizon, action width]


@dataclass(frozen=True)
class Targets:
    noisy: Any  # [samples * horizon, action width]
    time: Time
    state_draws: StateDraws
    readout: Readout
    velocity: Any  # `data - noise` for the actions of `readout`
    weights: Any  # 1 on their real columns, and 0 on padding
