"""A convolution with a long filter as one batched matmul. cuDNN runs it without the tensor cores."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Frames that share a window. More make the windows' copy smaller, and the filters' larger.
_BLOCK = 8


def conv1d(hidden: Tensor, layer: Any) -> Tensor:
    """`[B, C, T]` in and out, both channels-last in memory."""
    kind, (taps,), (padding,), groups = hidden.device.type, layer.kernel_size, layer.padding, layer.groups
    weight = layer.weight
    if torch.is_autocast_enabled(kind):
        hidden, weight = (each.to(torch.get_autocast_dtype(kind)) for each in (hidden, weight))
    length, width = hidden.shape[2] + 2 * padding - taps + 1, taps + _BLOCK - 1

    frames = F.pad(hidden.mT, (0, 0, padding, padding + -length % _BLOCK)).unflatten(2, (groups, -1))
    windows = frames.unfold(1, width, _BLOCK).permute(2, 0, 1, 4, 3).flatten(3).flatten(1, 2)
    # Each filter once for every frame of a block, shifted to its place in the window. The last frame's comes first.
    filters = F.pad(weight.mT, (0, 0, _BLOCK - 1, _BLOCK - 1)).unfold(1, width, 1).mT
    products = torch.bmm(windows, filters.reshape(groups, -1, windows.shape[2]).mT)

    blocks = products.unflatten(2, (-1, _BLOCK)).flip(3).permute(1, 3, 0, 2)
    output = blocks.reshape(len(hidden), -1, layer.out_channels)[:, :length]
    return (output if layer.bias is None else output + layer.bias.to(output.dtype)).mT
