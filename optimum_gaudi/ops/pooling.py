"""Statistics over each row's real frames, in fp32."""

import torch
from torch import Tensor

from .lengths import zero_padding
from .precision import at_least_float32, full_precision


def mean_over_time(hidden: Tensor, lengths: Tensor | None) -> Tensor:
    """`[B, T, C]` to `[B, C]`; 0 for a row with no frames."""
    with full_precision(hidden.device):
        return zero_padding(at_least_float32(hidden), lengths).sum(1) / _divisor(hidden, lengths, 0)


def mean_and_deviation_over_time(hidden: Tensor, lengths: Tensor | None) -> Tensor:
    """`[B, T, C]` to `[B, 2C]`. The deviation is the unbiased one, and 0 for fewer than two frames."""
    mean = mean_over_time(hidden, lengths)
    with full_precision(hidden.device):
        variance = zero_padding(hidden - mean[:, None], lengths).square().sum(1) / _divisor(hidden, lengths, 1)
        # A channel that never varies would get an infinite gradient from the root.
        varies = variance > 0
        return torch.cat([mean, torch.where(varies, torch.where(varies, variance, 1.0).sqrt(), 0.0)], dim=-1)


def _divisor(hidden: Tensor, lengths: Tensor | None, less: int) -> Tensor | int:
    return max(hidden.shape[1] - less, 1) if lengths is None else (lengths[:, None] - less).clamp(min=1).float()
