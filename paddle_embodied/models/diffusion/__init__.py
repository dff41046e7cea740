"""Diffusion Policy: a convolutional U-Net that denoises a chunk of actions, given the last few observations."""

from paddle_embodied.models.diffusion.config import DiffusionConfig
from paddle_embodied.models.diffusion.family import Diffusion

__all__ = ["Diffusion", "DiffusionConfig"]
