"""The one trainer, with its optimizer, schedules and logs."""

from paddle_embodied.training.trainer import Trainer

__all__ = ["Trainer"]
