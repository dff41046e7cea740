"""Frames travel in the narrowest type that holds them, and come out as the same numbers."""

import numpy as np
import pytest

from paddle_embodied import ops
from paddle_embodied.ops.arrays import to_tensor
from paddle_embodied.transforms.images import compact, resize, to_signed
from unittests.named_values import pixels

FRAME = np.concatenate([pixels("frame", 1, 6, 8, 3), np.full((1, 3, 8, 3), 255), np.zeros((1, 3, 8, 3))], 1).astype("B")


@pytest.mark.parametrize(
    ("other", "dtype"), [(FRAME, np.uint8), (resize(FRAME, 23, 7), np.int16), (FRAME * np.float32(0.9), np.float32)]
)
def test_compact_frames_are_scaled_to_the_same_values(other, dtype):
    for frame, sent in zip((FRAME, other), compact([FRAME, other]), strict=True):
        assert sent.dtype == dtype
        np.testing.assert_allclose(ops.signed_pixels(to_tensor(sent)).numpy(), to_signed(frame), atol=2e-7)
