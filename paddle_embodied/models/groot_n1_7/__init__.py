"""GR00T N1.7: Qwen3-VL with a flow-matching action head."""

from paddle_embodied.models.groot_n1_7.config import GrootN17Config
from paddle_embodied.models.groot_n1_7.family import GrootN17

__all__ = ["GrootN17", "GrootN17Config"]
