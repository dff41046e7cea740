"""Builds the objects from a config or a checkpoint, and passes them in. Paddle is imported only where it is used."""

from paddle_embodied.api.choices import load_config
from paddle_embodied.api.datasets import open_dataset
from paddle_embodied.api.exports import export
from paddle_embodied.api.policies import load_policy
from paddle_embodied.api.precomputing import precompute
from paddle_embodied.api.runs import train

__all__ = ["export", "load_config", "load_policy", "open_dataset", "precompute", "train"]
