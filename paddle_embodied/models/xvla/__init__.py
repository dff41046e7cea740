"""X-VLA: Florence-2's encoders and a transformer with a soft prompt for each robot."""

from paddle_embodied.models.xvla.config import XvlaConfig
from paddle_embodied.models.xvla.family import Xvla

__all__ = ["Xvla", "XvlaConfig"]
