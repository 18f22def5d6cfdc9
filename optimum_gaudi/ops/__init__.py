"""Tensor functions with static shapes: no host reads, and every random number drawn on the device."""

from .contrastive import sample_negative_indices
from .ctc import ctc_loss
from .spans import compute_mask_indices

__all__ = ["compute_mask_indices", "ctc_loss", "sample_negative_indices"]
