"""FastWAM: Wan's video transformer, with a narrow action expert that reads its keys and values."""

from paddle_embodied.models.fastwam.config import FastWamConfig
from paddle_embodied.models.fastwam.family import FastWam

__all__ = ["FastWam", "FastWamConfig"]
