"""From samples to SmolVLA's batch.

There are three streams of tokens: the prefix (each sample's images, then its text), one state token for each sample
that acts, and the actions. The prefix sees neither of the others, so a frozen backbone keeps no activations for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_embodied.backbones.sizes import Tiles
from paddle_embodied.core.errors import require
from paddle_embodied.core.ranges import Ranges, Span, offsets
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.text import Tokenizer
from paddle_embodied.models._text.family import acts
from paddle_embodied.models._text.transcripts import TokenTargets, attention_spans
from paddle_embodied.models.smolvla.config import SmolVlaConfig
from paddle_embodied.nn.positions import Angles
from paddle_embodied.transforms.images import compact
from paddle_embodied.transforms.vectors import pad_columns


@dataclass(frozen=True)
class Tokenize(Transform):
    tokenizer: Tokenizer
    limit: int

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        tokens = self.tokenizer.encode(sample.instruction.removesuffix("\n") + "\n")
        require(
            len(tokens) <= self.limit,
            f"The instruction '{sample.instruction[:60]}' has {len(tokens)} tokens. Raise model.max_text_tokens "
            f"({self.limit}), which costs nothing for shorter ones.",
        )
        return sample.with_extras(tokens=tokens)


@dataclass(frozen=True)
class Stream:
    """Where some tokens stand, and which keys they see."""

    angles: Angles
    ranges: Ranges


@dataclass(frozen=True)
class Observations:
    images: Tiles | None
    tokens: Any  # [text tokens]
    prefix_order: Any  # rows of [all image tokens, all text tokens], sample by sample
    prefix: Stream
    state: Any  # [samples that act, state width], or None if there are none
    state_tokens: Stream  # over the keys [prefix, states]
    self_attention: Stream  # of the actions, over the keys [prefix, states, actions]
    cross_attention: Stream  # of the actions, over the keys [prefix, states]
    noise: Any  # [samples that act, horizon, action width]


@dataclass(frozen=True)
class Targets:
    actions: Any  # of the shape of the noise
    weights: Any  # the same: 1 on real steps and dimensions
    time: Any  # [samples that act, 1, 1]
    time_features: Any
    text: TokenTargets | None


def _squares(samples: Sequence[Sample], side: int) -> list[np.ndarray]:
    """With black above and to the left."""
    frames = [view[0] for sample in samples for view in sample.images.values()]
    return compact([np.pad(item, ((side - item.shape[0], 0), (side - item.shape[1], 0), (0, 0))) for item in frames])


def prefix_starts(samples: Sequence[Sample], config: SmolVlaConfig) -> list[int]:
    return offsets(len(sample.images) * config.image_tokens + len(sample.extras["tokens"]) for sample in samples)


def observations_of(samples: Sequence[Sample], noise: np.ndarray, config: SmolVlaConfig) -> Observations:
    horizon, starts = config.action_horizon, prefix_starts(samples, config)
    image_starts = offsets(len(sample.images) * config.image_tokens for sample in samples)
    text_starts = offsets(len(sample.extras["tokens"]) for sample in samples)
    lengths, order, prefix_spans = np.diff(starts), [], []
    for i, sample in enumerate(samples):
        order.append(np.arange(image_starts[i], image_starts[i + 1]))
        order.append(image_starts[-1] + np.arange(text_starts[i], text_starts[i + 1]))
        is_answer = np.array(sample.extras.get("is_answer", ()), bool)
        prefix_spans += attention_spans(np.pad(is_answer, (lengths[i] - len(is_answer), 0)), starts[i])

    acting = [i for i, sample in enumerate(samples) if acts(sample)]
    first_state, first_action = starts[-1], starts[-1] + len(acting)
    state_spans, cross_spans, causal_spans = [], [], []
    for number, i in enumerate(acting):
        first, last = number * horizon, (number + 1) * horizon
        for keys in ((starts[i], starts[i + 1]), (first_state + number, first_state + number + 1)):
            state_spans.append(Span(number, number + 1, *keys))
            cross_spans.append(Span(first, last, *keys))
        causal_spans.append(Span(first, last, first_action + first, first_action + last, causal=True))

    def stream(positions: np.ndarray, spans: Sequence[Span]) -> Stream:
        return Stream(Angles.at(positions.ravel(), config.language.head_size), Ranges(spans))

    squares = _squares(samples, config.image_size)
    states = [np.zeros(0) if (state := samples[i].state) is None else state[0] for i in acting]
    return Observations(
        images=Tiles.of(squares, config.vision, config.pixel_shuffle, config.lagging_positions) if squares else None,
        tokens=np.concatenate([sample.extras["tokens"] for sample in samples]),
        prefix_order=np.concatenate(order),
        prefix=stream(np.concatenate([np.arange(length) for length in lengths]), prefix_spans),
        state=np.array([pad_columns(state, config.max_state_dim) for state in states], np.float32) if acting else None,
        state_tokens=stream(lengths[acting], state_spans),
        self_attention=stream(lengths[acting, None] + 1 + np.arange(horizon), cross_spans + causal_spans),
        cross_attention=stream(np.tile(np.arange(horizon), len(acting)), cross_spans),
        noise=noise,
    )
