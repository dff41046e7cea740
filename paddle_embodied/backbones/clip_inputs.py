"""The sizes and the pixels of CLIP's vision tower. Apart from the layers, so that they need no Paddle."""

from dataclasses import dataclass

import cv2
import numpy as np

from paddle_embodied.backbones.sizes import SiglipSize
from paddle_embodied.core.settings import setting

_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
_STD = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)


@dataclass(frozen=True)
class ClipSize(SiglipSize):
    """The defaults are ViT-H/14."""

    layers: int = setting(32, "Layers in the weights. The last is never run.", least=2)
    width: int = setting(1280, "Width of a token.", least=1)
    mlp: int = setting(5120, "Width of the MLP.", least=1)

    @property
    def tokens(self) -> int:
        """The patches and the class token."""
        return super().tokens + 1


def clip_pixels(frame: np.ndarray, side: int) -> np.ndarray:
    """RGB [H, W, 3] in 0..255, squeezed to a square and standardised. As in Wan, bicubic overshoot is not clipped."""
    square = cv2.resize(frame.astype(np.float32), (side, side), interpolation=cv2.INTER_CUBIC)
    return (square / np.float32(255) - _MEAN) / _STD
