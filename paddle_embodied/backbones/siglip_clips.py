"""How the tokens of `SiglipVideo` lie. It is made on the host, and imports no Paddle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from paddle_embodied.backbones.sizes import SiglipSize
from paddle_embodied.core.ranges import Ranges, offsets
from paddle_embodied.nn.positions import frequencies


@dataclass(frozen=True)
class Clips:
    """Tokens lie clip by clip and frame by frame, the oldest first. Clips may differ in length."""

    ages: Any  # of each token, in frames
    age_features: Any  # [ages, width]; zeros for the present, so that one frame alone is encoded as an image is
    frame_ranges: Ranges
    by_patch: Any  # the rows in the order that puts each patch's frames side by side
    patch_ranges: Ranges  # in that order
    by_frame: Any  # back again
    present: Any  # the rows of each clip's last frame
    present_ranges: Ranges

    @classmethod
    def of(cls, lengths: Sequence[int], size: SiglipSize) -> Self:
        starts = offsets(length * size.tokens for length in lengths)
        rows = [np.arange(start, end).reshape(-1, size.tokens) for start, end in zip(starts, starts[1:], strict=False)]
        by_patch = np.concatenate([clip.T for clip in rows], axis=None)
        angles = np.outer(-np.arange(max(lengths)), frequencies(size.width // 2, 10_000.0))
        features = np.stack([np.sin(angles), np.cos(angles) - 1], axis=2, dtype=np.float32)
        return cls(
            ages=np.concatenate([np.arange(length)[::-1] for length in lengths]).repeat(size.tokens),
            age_features=features.reshape(-1, size.width),
            frame_ranges=Ranges.blocks([size.tokens] * sum(lengths)),
            by_patch=by_patch,
            patch_ranges=Ranges.blocks(np.repeat(lengths, size.tokens).tolist(), causal=True),
            by_frame=np.argsort(by_patch),
            present=np.concatenate([clip[-1] for clip in rows]),
            present_ranges=Ranges.blocks([size.tokens] * len(lengths)),
        )
