"""Cosmos3: a language model with a second set of weights, which denoises future video and actions together."""

from paddle_embodied.models.cosmos3.config import Cosmos3Config
from paddle_embodied.models.cosmos3.family import Cosmos3

__all__ = ["Cosmos3", "Cosmos3Config"]
