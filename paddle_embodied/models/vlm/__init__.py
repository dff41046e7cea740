"""SmolVLM2 and Qwen3-VL, fine-tuned on packed conversations."""

from paddle_embodied.models.vlm.config import VlmConfig, VlmDataConfig
from paddle_embodied.models.vlm.family import Vlm

__all__ = ["Vlm", "VlmConfig", "VlmDataConfig"]
