"""Lengths are the source of truth, always int32; masks derive from them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def mask_to_lengths(mask: Tensor) -> Tensor:
    """Real positions per row `[B]` of a right-padded `[B, T]` mask. Exact for any dtype, bf16 included."""
    return mask.bool().sum(-1, dtype=torch.int32)


def full_lengths(rows: int, size: int, device: torch.device | str | None) -> Tensor:
    return torch.full((rows,), size, dtype=torch.int32, device=device)


def lengths_to_mask(lengths: Tensor, size: int) -> Tensor:
    """Boolean `[B, size]`, True at real positions."""
    return torch.arange(size, dtype=torch.int32, device=lengths.device) < lengths[:, None]


def key_mask(lengths: Tensor | None, size: int) -> Tensor | None:
    """`[B, 1, 1, size]`. A row with no frames attends to its first: kernels are undefined on a fully masked row."""
    return None if lengths is None else lengths_to_mask(lengths.clamp(min=1), size)[:, None, None]


def padded_conv_lengths(lengths: Tensor, kernel: int, stride: int, padding: int) -> Tensor:
    """An empty row stays empty."""
    return torch.where(lengths > 0, conv_output_lengths(lengths + 2 * padding, [kernel], [stride]), 0)


def conv_output_lengths(lengths: Tensor, kernels: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Lengths after a stack of unpadded convolutions; 0, never negative, for a row that is too short."""
    stride = math.prod(strides)
    return (lengths + (stride - receptive_field(kernels, strides))).clamp(min=0) // stride


def receptive_field(kernels: Sequence[int], strides: Sequence[int]) -> int:
    """The fewest inputs from which a stack of unpadded convolutions makes one output."""
    size = 1
    for kernel, stride in zip(kernels[::-1], strides[::-1], strict=True):
        size = (size - 1) * stride + kernel
    return size


def zero_padding(hidden: Tensor, lengths: Tensor | None) -> Tensor:
    """`hidden` `[B, T, C]` with zeros beyond each row's length: what a padded convolution sees past a clip's end."""
    if lengths is None:
        return hidden
    return torch.where(lengths_to_mask(lengths, hidden.shape[1])[:, :, None], hidden, 0.0)
