"""CTC fine-tuning."""

from .arguments import TRAINING_DEFAULTS, DataArguments, ModelArguments
from .finetune import finetune

__all__ = ["TRAINING_DEFAULTS", "DataArguments", "ModelArguments", "finetune"]
