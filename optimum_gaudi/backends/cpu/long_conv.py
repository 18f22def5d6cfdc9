"""Training a convolution with a long filter, such as the position embedding's 128 taps.

oneDNN's kernels for padded input and for the filter's gradient are several times slower than its unpadded forward one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .frames import as_image, padded_frames

# Time is cut into about so many pieces, which stand in for channels and so fill the vector registers.
_PIECES = 32


def conv1d(hidden: Tensor, layer: Any) -> Tensor:
    """`[B, C, T]` in and out, both channels-last in memory."""
    output = _Convolution.apply(padded_frames(hidden, *layer.padding), layer.weight.to(hidden.dtype), layer.groups)
    return (output if layer.bias is None else output + layer.bias.to(hidden.dtype)).transpose(1, 2)


class _Convolution(torch.autograd.Function):
    """Unpadded, on `[B, T, C]`."""

    @staticmethod
    def forward(ctx: Any, frames: Tensor, weight: Tensor, groups: int) -> Tensor:
        ctx.save_for_backward(frames, weight)
        ctx.groups = groups
        return _convolve(frames, weight, groups)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        (frames, weight), to_frames, to_weight = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            to_image = F.conv_transpose2d(as_image(incoming), weight[:, :, None], groups=ctx.groups)
            to_frames = to_image[:, :, 0].transpose(1, 2)
        if ctx.needs_input_grad[1]:
            to_weight = _filter_gradient(frames, incoming, ctx.groups)
        return to_frames, to_weight, None


def _filter_gradient(frames: Tensor, incoming: Tensor, groups: int) -> Tensor:
    """Itself a convolution: of `frames` with `incoming` as the filter, where rows and channels have changed places."""
    rows, length, channels = incoming.shape
    pieces = -(-_PIECES // rows)
    size = -(-length // pieces)
    frames, incoming = (F.pad(each, (0, 0, 0, pieces * size - length)) for each in (frames, incoming))
    windows = frames.unflatten(2, (groups, -1)).unfold(1, frames.shape[1] - (pieces - 1) * size, size)
    filters = incoming.reshape(-1, size, channels).permute(2, 0, 1)
    return _convolve(windows.permute(3, 4, 2, 0, 1).flatten(2), filters, groups).permute(2, 0, 1).contiguous()


def _convolve(frames: Tensor, weight: Tensor, groups: int) -> Tensor:
    return F.conv2d(as_image(frames), weight[:, :, None], groups=groups)[:, :, 0].transpose(1, 2)
