"""The sizes of Wan's video transformer, and the host-side description of its tokens. No Paddle.

These are built with a batch, or inside `predict`. `to_tensors` turns their arrays into tensors.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.core.errors import require
from paddle_embodied.core.ranges import Ranges, Span, offsets
from paddle_embodied.core.settings import setting
from paddle_embodied.nn.flow import TRAIN_STEPS
from paddle_embodied.nn.positions import Angles, frequencies, sinusoid

PATCH = 2  # a token covers this many latent rows and columns of one latent frame


@dataclass(frozen=True)
class WanSize:
    """The defaults are Wan2.2-TI2V-5B."""

    layers: int = setting(30, "Blocks.", least=1)
    width: int = setting(3072, "Width of a token.", least=1)
    heads: int = setting(24, "Attention heads.", least=1)
    head_size: int = setting(128, "Width of a head.", least=6)
    mlp: int = setting(14336, "Width of the MLP.", least=1)
    in_channels: int = setting(48, "Latent channels read.", least=1)
    out_channels: int = setting(48, "Latent channels predicted.", least=1)
    text_width: int = setting(4096, "Width of the text encoder's output.", least=1)
    time_width: int = setting(256, "Width of the time sinusoid.", least=2)
    image_width: int = setting(0, "Width of the image encoder's output. 0: no image cross-attention.", least=0)

    def __post_init__(self) -> None:
        require(self.head_size % 2 == 0 and self.time_width % 2 == 0, "Wan's head_size and time_width must be even.")


WAN21_I2V_14B = WanSize(layers=40, width=5120, heads=40, mlp=13824, in_channels=36, out_channels=16, image_width=1280)


def to_patches(latents: Any) -> Any:
    """An array or tensor [C, T, H, W] as [tokens, 4 C]. Tokens run frame, row, column; a row runs channel, dy, dx."""
    channels, frames, height, width = latents.shape
    grid = latents.reshape([channels, frames, height // PATCH, PATCH, width // PATCH, PATCH])
    return grid.transpose([1, 2, 4, 0, 3, 5]).reshape([-1, channels * PATCH**2])


def from_patches(patches: Any, height: int, width: int) -> Any:
    """Undoes `to_patches`, for latent frames of this height and width."""
    channels = patches.shape[1] // PATCH**2
    grid = patches.reshape([-1, height // PATCH, width // PATCH, channels, PATCH, PATCH])
    return grid.transpose([3, 0, 1, 4, 2, 5]).reshape([channels, -1, height, width])


def grid_positions(frames: int, rows: int, columns: int, first_frame: int = 0) -> np.ndarray:
    """The (frame, row, column) of each token of a clip with `rows` by `columns` tokens in a frame."""
    return np.indices((frames, rows, columns)).reshape(3, -1).T + np.array([first_frame, 0, 0])


def grid_radians(positions: np.ndarray, head_size: int) -> np.ndarray:
    """Rotary angles for (frame, row, column) positions, which may be fractions. Join them, then `Angles.of`."""
    side = head_size // 6
    pairs = (head_size // 2 - 2 * side, side, side)
    return np.hstack([np.outer(positions[:, axis], frequencies(count, 10_000.0)) for axis, count in enumerate(pairs)])


def line_radians(positions: np.ndarray, head_size: int) -> np.ndarray:
    """The same for tokens that have one position, such as actions."""
    return np.outer(positions, frequencies(head_size // 2, 10_000.0))


def time_features(sigmas: Any, width: int) -> np.ndarray:
    """One row for each noise level in [0, 1]."""
    return sinusoid(TRAIN_STEPS * np.asarray(sigmas, np.float64), frequencies(width // 2, 10_000.0), cos_first=True)


def owner_ranges(runs: Iterable[tuple[int, int]], key_lengths: Sequence[int]) -> Ranges:
    """Cross-attention. Each run of queries, given in order as (tokens, owner), sees all the keys of its owner."""
    runs, keys = list(runs), offsets(key_lengths)
    queries = offsets(tokens for tokens, _ in runs)
    return Ranges((queries[i], queries[i + 1], keys[owner], keys[owner + 1]) for i, (_, owner) in enumerate(runs))


@dataclass(frozen=True)
class TextRows:
    """Wan pads each prompt with zero vectors and attends to them. They are equal, so one key stands for them all."""

    order: Any  # each key's row in [the prompts' real tokens end to end, the extra tokens, one row of zeros]
    key_bias: Any  # the log of how many tokens each key stands for
    key_lengths: tuple[int, ...]  # for `owner_ranges`

    @classmethod
    def of(cls, lengths: Sequence[int], padded: int, extra: Sequence[int] | None = None) -> Self:
        """For prompts of these lengths, which upstream pads to `padded`. Prompt i is followed by `extra[i]` tokens."""
        if max(lengths) > padded:
            raise ValueError(f"A prompt of {max(lengths)} tokens is longer than the {padded} that it is padded to.")
        words, added = offsets(lengths), offsets(extra or [0] * len(lengths))
        rows, repeats = [], []
        for i, length in enumerate(lengths):
            real = [*range(words[i], words[i + 1]), *range(words[-1] + added[i], words[-1] + added[i + 1])]
            rows.append(real)
            repeats += [1] * len(real)
            if length < padded:
                rows[-1].append(words[-1] + added[-1])  # the row of zeros
                repeats.append(padded - length)
        return cls(np.concatenate(rows), np.log(repeats).astype(np.float32), tuple(map(len, rows)))


@dataclass(frozen=True)
class TokenRows:
    """Where the tokens of one pass are, and what they see."""

    groups: Any  # int32 [tokens]: each token's row in the time table
    angles: Angles
    ranges: Ranges  # self-attention, over the keys [past, these tokens]
    text_ranges: Ranges
    image_ranges: Ranges | None = None

    def first(self, tokens: int) -> Self:
        """The same keys, with only the first tokens as queries. The spans must not be causal."""
        return dataclasses.replace(
            self,
            groups=self.groups[:tokens],
            angles=Angles(self.angles.cos[:tokens], self.angles.sin[:tokens]),
            ranges=_first_queries(self.ranges, tokens),
            text_ranges=_first_queries(self.text_ranges, tokens),
            image_ranges=self.image_ranges and _first_queries(self.image_ranges, tokens),
        )


def _first_queries(ranges: Ranges, count: int) -> Ranges:
    if any(span.causal for span in ranges.spans):
        raise ValueError("Cutting a causal span would move its diagonal.")
    return Ranges(Span(span.q_start, min(span.q_end, count), span.k_start, span.k_end) for span in ranges.spans)
