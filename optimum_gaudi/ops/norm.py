"""wav2vec2's first convolution and its group norm, as one batched matmul."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .lengths import conv_output_lengths, zero_padding
from .precision import at_least_float32, full_precision
from .windows import windows_of


def normalized_conv_factors(
    samples: Tensor, lengths: Tensor | None, filters: Tensor, stride: int, gain: Tensor, shift: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Two factors whose product `[B, T, C]` is `samples` `[B, N]` convolved with `filters` `[C, K]` and normalised.

    Statistics cover only the windows inside each row's `lengths`. A channel is linear in the input
    window, so its mean and variance follow from the windows' mean and K x K covariance. Normalising
    thus reduces to centring the windows and scaling the filters per clip, and the model's largest
    tensor is written once and never read back.
    """
    width = filters.shape[1]
    frames = (samples.shape[1] - width) // stride + 1
    with full_precision(samples.device):
        samples = at_least_float32(samples)
        windows = windows_of(samples, [width], [stride])
        counts = None if lengths is None else conv_output_lengths(lengths, [width], [stride])
        divisor = frames if counts is None else counts.clamp(min=1)[:, None, None].to(windows.dtype)

        mean = zero_padding(windows, counts).sum(1, keepdim=True) / divisor
        centred = zero_padding(windows - mean, counts)
        taps = at_least_float32(filters).T
        variance = _energy(centred, taps) / divisor
        scaled = taps * (at_least_float32(gain) * torch.rsqrt(variance + eps))

        # A constant input of 1 carries the shift through the same matmul.
        weights = torch.cat([scaled, shift.to(scaled.dtype).expand(len(scaled), 1, -1)], dim=1)
        inputs = F.pad(centred, (0, 1), value=1.0)
    return inputs.to(filters.dtype), weights.to(filters.dtype)


def _energy(windows: Tensor, taps: Tensor) -> Tensor:
    """The sum over time of `(windows @ taps) ** 2` as `[B, 1, C]`, without forming that product.

    Neighbouring samples are so alike that, for a filter in a quiet band (above 4 kHz in telephone
    audio), the quadratic form cancels to rounding noise. A cosine basis nearly decorrelates them.
    """
    width = len(taps)
    centres = torch.arange(width, dtype=taps.dtype, device=taps.device) + 0.5
    orders = torch.arange(width, dtype=taps.dtype, device=taps.device)
    basis = torch.cos(centres[:, None] * orders * (math.pi / width))
    basis = basis * torch.rsqrt(basis.square().sum(0))
    windows, taps = windows @ basis, basis.T @ taps
    return ((windows.transpose(1, 2) @ windows @ taps) * taps).sum(1, keepdim=True).clamp(min=0)
