"""Which tokens see which. A sample has up to four parts, and one pass of an expert runs some parts of every sample.

The present frame is always clean and sees only itself, so it is computed once: for both copies of the video that `idm`
trains on, and for all the steps of a sampler.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_embodied.backbones.wan_tokens import TokenRows, grid_positions, grid_radians, line_radians, owner_ranges
from paddle_embodied.core.ranges import Ranges, offsets
from paddle_embodied.models.fastwam.config import FastWamConfig
from paddle_embodied.nn.positions import Angles


class Part(enum.Enum):
    PRESENT = enum.auto()  # the first latent frame
    FUTURE = enum.auto()  # the later ones, being denoised
    GUIDE = enum.auto()  # the later ones again, as `idm` shows them to the actions
    ACTIONS = enum.auto()


def video_seen_by_actions(config: FastWamConfig) -> tuple[Part, ...]:
    """In the order of their keys."""
    if config.variant == "joint":
        return Part.FUTURE, Part.PRESENT
    if config.variant == "idm":
        return Part.PRESENT, Part.GUIDE
    return (Part.PRESENT,)


@dataclass(frozen=True)
class Passes:
    """Describes the passes over one batch."""

    config: FastWamConfig
    grids: Sequence[tuple[int, int]]  # each sample's rows and columns of tokens
    text_keys: Sequence[int]  # how many keys each sample's prompt has

    def _radians(self, part: Part, grid: tuple[int, int]) -> np.ndarray:
        head_size = self.config.video.head_size
        if part is Part.ACTIONS:
            return line_radians(np.arange(self.config.action_horizon), head_size)
        frames, first_frame = (1, 0) if part is Part.PRESENT else (self.config.future_frames, 1)
        return grid_radians(grid_positions(frames, *grid, first_frame), head_size)

    def _seen_by(self, part: Part) -> tuple[Part, ...]:
        if part is Part.PRESENT:
            return (part,)
        return (part, *video_seen_by_actions(self.config)) if part is Part.ACTIONS else (part, Part.PRESENT)

    def layout(self, parts: Sequence[Part], cached: Sequence[Part] = ()) -> TokenRows:
        """A pass over `parts`, whose keys follow those that an earlier pass left for the `cached` parts.

        A segment is one part of one sample. Segments are ordered by part and then by sample, and each has its own row
        in the table of times.
        """
        samples = range(len(self.grids))
        radians = {(part, i): self._radians(part, self.grids[i]) for part in (*cached, *parts) for i in samples}
        edges = offsets(map(len, radians.values()))
        keys = {segment: (edges[index], edges[index + 1]) for index, segment in enumerate(radians)}
        cached_keys = edges[len(cached) * len(samples)]
        segments = [(part, i) for part in parts for i in samples]
        spans = []
        for part, i in segments:
            start, end = keys[part, i]
            spans += [(start - cached_keys, end - cached_keys, *keys[seen, i]) for seen in self._seen_by(part)]
        lengths = [len(radians[segment]) for segment in segments]
        return TokenRows(
            np.repeat(np.arange(len(segments), dtype=np.int32), lengths),
            Angles.of(np.concatenate([radians[segment] for segment in segments])),
            Ranges(spans),
            owner_ranges([(len(radians[part, i]), i) for part, i in segments], self.text_keys),
        )
