"""Strided convolutions with one input channel, which is what a speech model's first layer is.

A Gaudi 2 was measured to give such a layer a wrong weight gradient. Where it trains there, it is a matmul instead.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..backends import backend_of
from ..ops.windows import conv_as_matmul


class OneChannelGuard:
    """Mixed into a convolution of torch's. It changes nothing for other shapes, on other devices or in inference."""

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        learns = weight.requires_grad and torch.is_grad_enabled()
        if learns and _is_affected(self) and not backend_of(input).kernels.has_one_channel_gradient:
            return conv_as_matmul(input, weight, bias, self.stride, self.padding)
        return super()._conv_forward(input, weight, bias)  # type: ignore[misc]


class Conv1d(OneChannelGuard, nn.Conv1d):
    pass


class Conv2d(OneChannelGuard, nn.Conv2d):
    pass


def guard_one_channel_convolutions(model: nn.Module) -> None:
    guarded: dict[type, type] = {nn.Conv1d: Conv1d, nn.Conv2d: Conv2d}
    for module in model.modules():
        if type(module) in guarded and _is_affected(module):
            module.__class__ = guarded[type(module)]


def _is_affected(layer: Any) -> bool:
    is_usual = max(layer.dilation) == 1 and layer.padding_mode == "zeros"
    return layer.in_channels == 1 and max(layer.stride) > 1 and is_usual
