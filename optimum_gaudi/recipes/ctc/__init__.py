"""CTC fine-tuning."""

from .arguments import ARGUMENTS, TRAINING_DEFAULTS
from .finetune import train

__all__ = ["ARGUMENTS", "TRAINING_DEFAULTS", "train"]
