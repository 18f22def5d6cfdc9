"""Which layers a backend may compute from their weights, without calling them."""

from typing import Any

from torch import nn

_LEAST_LONG_TAPS = 16


def is_plain(layer: Any, kind: type[nn.Module]) -> bool:
    """LoRA, hooks and quantised weights need the module to be called."""
    hooked = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    hooked = hooked or layer._backward_hooks or layer._backward_pre_hooks
    hooked = hooked or nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    if hooked or type(layer).forward is not kind.forward:
        return False
    if kind is nn.Conv1d and (layer.padding_mode != "zeros" or isinstance(layer.padding, str)):
        return False
    return all(type(each) is nn.Parameter for each in layer.parameters())


def has_long_filter(layer: Any) -> bool:
    """As the position embedding's 128 taps are, for which the libraries have no good kernels."""
    return layer.kernel_size[0] >= _LEAST_LONG_TAPS and (layer.stride, layer.dilation) == ((1,), (1,))
