"""CTC fine-tuning."""

from .arguments import DataArguments, ModelArguments
from .finetune import finetune

__all__ = ["DataArguments", "ModelArguments", "finetune"]
