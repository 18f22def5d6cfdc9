"""Batch norm over real frames. Gaudi's kernel takes only fp32 parameters, and any kernel would count the padding."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.lengths import zero_padding
from ..ops.precision import at_least_float32, full_precision


def batch_norm(norm: Any, hidden: Tensor, lengths: Tensor | None) -> Tensor:
    """What the module `norm` does, for `[B, T, C]`."""
    with full_precision(hidden.device):
        values = at_least_float32(hidden)
        learns = norm.training and not getattr(norm, "is_frozen", False)
        mean, variance = _statistics(norm, values, lengths) if learns else (norm.running_mean, norm.running_var)
        gain = norm.weight * torch.rsqrt(at_least_float32(variance) + norm.eps)
        return ((values - mean) * gain + norm.bias).to(hidden.dtype)


def freeze_statistics(model: nn.Module, frozen: bool | None) -> None:
    """With None, those that were ever learned: a new model's would normalise nothing. Gains and biases still train."""
    norm: Any
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm1d) and each.track_running_stats):
        norm.is_frozen = bool(norm.running_var.cpu().ne(1).any()) if frozen is None else frozen


def _statistics(norm: Any, values: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean and variance of the batch's real frames. A batch of filler leaves the running ones alone."""
    count = zero_padding(torch.ones_like(values[..., :1]), lengths).sum()
    mean = zero_padding(values, lengths).sum((0, 1)) / count.clamp(min=1)
    spread = zero_padding(values - mean, lengths).square().sum((0, 1))
    with torch.no_grad():
        momentum = torch.where(count > 1, norm.momentum, 0.0)
        norm.running_mean += momentum * (mean - norm.running_mean)
        norm.running_var += momentum * (spread / (count - 1).clamp(min=1) - norm.running_var)
        norm.num_batches_tracked += (count > 1).long()
    return mean, spread / count.clamp(min=1)
