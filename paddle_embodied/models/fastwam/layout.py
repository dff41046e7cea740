"""Which tokens see which. A sample has up to four parts, and a pass runs some parts of every sample.

The present frame is always clean and sees only itself, so it is computed once: for both copies of the video that `idm`
trains on, and for all the steps of a sampler.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_embodied.backbones.wan_layout import TokenLayout, grid_positions, grid_radians, line_radians, owner_ranges
from paddle_embodied.core.ranges import Ranges, offsets
from paddle_embodied.models.fastwam.config import FastWamConfig
from paddle_embodied.nn.positions import Angles


class Part(enum.Enum):
    PRESENT = enum.auto()  # the first latent frame
    FUTURE = enum.auto()  # the later ones, being denoised
    GUIDE = enum.auto()  # the later ones again, as `idm` shows them to the actions
    ACTIONS = enum.auto()


def video_seen_by_actions(config: FastWamConfig) -> tuple[Part, ...]:
    """In the order in which a pass lays them."""
    return {"joint": (Part.FUTURE, Part.PRESENT), "idm": (Part.PRESENT, Part.GUIDE)}.get(
        config.variant, (Part.PRESENT,)
    )


@dataclass(frozen=True)
class Layouts:
    """Lays out the passes over one batch."""

    config: FastWamConfig
    grids: Sequence[tuple[int, int]]  # each sample's rows and columns of tokens
    text_keys: Sequence[int]

    def _radians(self, part: Part, grid: tuple[int, int]) -> np.ndarray:
        head_size = self.config.video.head_size
        if part is Part.ACTIONS:
            return line_radians(np.arange(self.config.action_horizon), head_size)
        frames, first = (1, 0) if part is Part.PRESENT else (self.config.future_frames, 1)
        return grid_radians(grid_positions(frames, *grid, first), head_size)

    def of(self, parts: Sequence[Part], past: Sequence[Part] = ()) -> TokenLayout:
        """Tokens run part by part, then sample by sample, and so do the keys of `past` and the time table's rows."""
        samples = range(len(self.grids))
        radians = {(part, i): self._radians(part, self.grids[i]) for part in (*past, *parts) for i in samples}
        edges = offsets(map(len, radians.values()))
        keys = {run: (edges[index], edges[index + 1]) for index, run in enumerate(radians)}
        runs, first = [(part, i) for part in parts for i in samples], edges[len(past) * len(samples)]
        spans = []
        for part, i in runs:
            start, end = keys[part, i]
            others = video_seen_by_actions(self.config) if part is Part.ACTIONS else (Part.PRESENT,)
            spans += [(start - first, end - first, *keys[seen, i]) for seen in dict.fromkeys((part, *others))]
        lengths = [len(radians[run]) for run in runs]
        return TokenLayout(
            np.repeat(np.arange(len(runs), dtype=np.int32), lengths),
            Angles.of(np.concatenate([radians[run] for run in runs])),
            Ranges(spans),
            owner_ranges([(len(radians[run]), run[1]) for run in runs], self.text_keys),
        )
