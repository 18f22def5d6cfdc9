"""Views of a convolution's input `[B, C, T]`, which is channels-last in memory."""

import torch.nn.functional as F
from torch import Tensor


def windows(hidden: Tensor, taps: int, stride: int) -> Tensor:
    """`[B, outputs, taps * C]`. Times `weight.mT.flatten(1).T`, they are the convolution."""
    return hidden.mT.unfold(1, taps, stride).mT.flatten(2)


def padded_frames(hidden: Tensor, padding: int) -> Tensor:
    """`[B, T, C]`."""
    return F.pad(hidden.mT, (0, 0, padding, padding)) if padding else hidden.mT


def as_image(frames: Tensor) -> Tensor:
    """`[B, T, C]` as `[B, C, 1, T]`."""
    return frames.contiguous()[:, None].permute(0, 3, 1, 2)
