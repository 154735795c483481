"""The trainer, its step and its hooks."""

from centernet2.engine.default_trainer import guard_default_trainer
from centernet2.engine.trainer import Trainer

guard_default_trainer()

__all__ = ["Trainer"]
