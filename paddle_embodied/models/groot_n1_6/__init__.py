"""GR00T N1.6: Eagle 3 with a flow-matching action head."""

from paddle_embodied.models.groot_n1_6.config import GrootN16Config
from paddle_embodied.models.groot_n1_6.family import GrootN16

__all__ = ["GrootN16", "GrootN16Config"]
