"""Class labels, in ways that need no check on the host."""

import torch
from torch import Tensor

from .precision import at_least_float32, full_precision


def is_class(labels: Tensor, classes: int) -> Tensor:
    """Boolean one-hot `[..., classes]`. `F.one_hot` would read the labels on the host to check them."""
    return labels.int()[..., None] == torch.arange(classes, dtype=torch.int32, device=labels.device)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The fp32 mean over labels other than -100, or 0 if there are none. An impossible label makes it NaN."""
    with full_precision(logits.device):
        counted, classes = labels != -100, logits.shape[-1]
        valid = (labels >= 0) & (labels < classes)
        picked = at_least_float32(logits).log_softmax(-1).gather(-1, torch.where(valid, labels, 0).long()[..., None])
        losses = torch.where(valid, -picked[..., 0], torch.where(counted, torch.nan, 0.0))
        return losses.sum() / counted.to(losses.dtype).sum().clamp(min=1)
