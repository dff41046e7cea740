"""DreamZero: a Wan video transformer that denoises the next block of video and its actions together."""

from paddle_embodied.models.dreamzero.config import DreamZeroConfig
from paddle_embodied.models.dreamzero.family import DreamZero

__all__ = ["DreamZero", "DreamZeroConfig"]
