"""Heavy layers for inference in floating point: the device's faster kernel, where it has one."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ..backends import backend_of
from ..backends.kernels import AttentionKernel, Kernel


class FloatLayers:
    """What takes the place of each heavy layer. Each narrower precision is a subclass. `name` is a module's path."""

    precision: str | None = None
    """Its name in `EIGHT_BITS`, if it has one."""
    magnifies_rounding = False
    """Whether the last bits that padding changes can change a text."""

    def swap_layer(self, name: str, layer: Any, gelu: bool, dtype: torch.dtype) -> nn.Module | None:
        """For a plain linear layer or convolution, and with `gelu` for the GELU after it. None leaves both."""
        kernel = backend_of(next(layer.parameters())).kernels.for_inference(layer, gelu, dtype)
        return None if kernel is None else with_kernel(layer, kernel, dtype)

    def swap_attention(self, name: str) -> AttentionKernel | None:
        """For the attention between a module's projections."""
        return None

    def describe(self) -> str:
        """What the log adds to the name of a narrow precision."""
        return ""


def swap_light_layer(layer: Any) -> nn.Module | None:
    """It keeps the dtype of its weights. An LSTM gets `products`: per layer, with the input and with the state."""
    dtype, kernels = (weight := next(layer.parameters())).dtype, backend_of(weight).kernels
    if not isinstance(layer, nn.LSTM):
        return FloatLayers().swap_layer("", layer, False, dtype)
    swapped, lstm = shallow_copy(layer), layer.all_weights
    parts = [[SimpleNamespace(weight=each[side], bias=each[side + 2]) for side in (0, 1)] for each in lstm]
    swapped.products = [[kernels.for_inference(part, False, dtype) for part in pair] for pair in parts]
    return swapped if all(map(all, swapped.products)) else None


def with_kernel(layer: nn.Module, kernel: Kernel, dtype: torch.dtype) -> nn.Module:
    """A layer that calls `kernel`, and keeps the attributes that model code reads."""
    swapped = shallow_copy(layer)
    swapped.forward = lambda hidden: kernel(hidden.to(dtype))
    return swapped


def shallow_copy(module: nn.Module) -> Any:
    """With the same weights and hooks. `copy.copy` refuses a weight norm."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    return copy
