"""LingBot-VA: one Wan transformer that predicts video and actions in turn, chunk by chunk."""

from paddle_embodied.models.lingbot_va.config import LingBotVAConfig
from paddle_embodied.models.lingbot_va.family import LingBotVA

__all__ = ["LingBotVA", "LingBotVAConfig"]
