"""π0.5: PaliGemma with a flow-matching action expert."""

from paddle_embodied.models.pi05.config import Pi05Config
from paddle_embodied.models.pi05.family import Pi05

__all__ = ["Pi05", "Pi05Config"]
