"""Views of a convolution's input `[B, C, T]`, which is channels-last in memory."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor


def is_matmul(layer: Any) -> bool:
    """Whether the convolution is its `windows` times one matrix."""
    return (layer.groups, layer.padding, layer.dilation) == (1, (0,), (1,))


def windows(hidden: Tensor, layer: Any) -> Tensor:
    """`[B, outputs, taps * C]`."""
    return hidden.mT.unfold(1, layer.kernel_size[0], layer.stride[0]).mT.flatten(2)


def padded_frames(hidden: Tensor, layer: Any) -> Tensor:
    """`[B, T, C]`, with the layer's padding."""
    return F.pad(hidden.mT, (0, 0, *layer.padding * 2)) if any(layer.padding) else hidden.mT


def as_image(frames: Tensor) -> Tensor:
    """`[B, T, C]` as `[B, C, 1, T]`."""
    return frames.contiguous()[:, None].permute(0, 3, 1, 2)
