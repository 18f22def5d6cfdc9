"""A convolution's input windows, written out so that a matmul can take its place."""

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor


def windows_of(signal: Tensor, kernel: Sequence[int], stride: Sequence[int]) -> Tensor:
    """`[B, *positions, taps]` from `signal` `[B, *sizes]`. `Tensor.unfold` has no kernel in Gaudi's lazy mode."""
    axes = [
        [slice(tap, tap + (size - width) // step * step + 1, step) for tap in range(width)]
        for size, width, step in zip(signal.shape[1:], kernel, stride, strict=True)
    ]
    return torch.stack([signal[(slice(None), *taps)] for taps in product(*axes)], dim=-1)


def conv_as_matmul(
    signal: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """The convolution of `signal` `[B, 1, *sizes]` with `weight` `[C, 1, *kernel]`, as `[B, C, *positions]`."""
    signal = F.pad(signal, [side for each in reversed(padding) for side in (each, each)]) if any(padding) else signal
    return F.linear(windows_of(signal[:, 0], weight.shape[2:], stride), weight.flatten(1), bias).movedim(-1, 1)
