"""ACT: a transformer that regresses a chunk of actions, and learns as the decoder of a variational autoencoder."""

from paddle_embodied.models.act.config import ActConfig
from paddle_embodied.models.act.family import Act

__all__ = ["Act", "ActConfig"]
