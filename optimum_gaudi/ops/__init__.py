"""Tensor functions with static shapes: no host reads, and every random number drawn on the device."""

from .ctc import ctc_loss
from .spans import compute_mask_indices

__all__ = ["compute_mask_indices", "ctc_loss"]
