"""Heavy layers for inference in floating point: the device's faster kernel, where it has one."""

from typing import Any

import torch
from torch import nn

from ..backends import backend_of
from .preparation import shallow_copy


def swap_layer(layer: Any, gelu: bool, dtype: torch.dtype) -> nn.Module | None:
    """What takes the place of a plain linear layer or convolution, and with `gelu` of the GELU after it."""
    if (kernel := backend_of(next(layer.parameters())).kernels.for_inference(layer, gelu, dtype)) is None:
        return None
    swapped = shallow_copy(layer)
    swapped.forward = lambda hidden: kernel(hidden.to(dtype))
    return swapped
