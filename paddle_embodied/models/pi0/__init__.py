"""π0: a variant of π0.5, whose action expert reads the state as a token and the time beside each action."""

from paddle_embodied.models.pi0.config import Pi0Config
from paddle_embodied.models.pi0.family import Pi0

__all__ = ["Pi0", "Pi0Config"]
