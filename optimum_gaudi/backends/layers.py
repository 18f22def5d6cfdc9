"""Which layers a kernel may compute from their weights, without calling them."""

from typing import Any

from torch import nn

_LEAST_LONG_TAPS = 16


def is_hooked(module: Any) -> bool:
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooked or nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def is_plain(layer: Any) -> bool:
    """Whether it is a linear layer or a convolution, and no more. LoRA, hooks and quantised weights need the call."""
    if type(layer).forward is nn.Conv1d.forward:
        if layer.padding_mode != "zeros" or isinstance(layer.padding, str) or layer.dilation != (1,):
            return False
    elif type(layer).forward is not nn.Linear.forward:
        return False
    ordinary = all(type(each) is nn.Parameter for each in layer.parameters())
    return ordinary and not is_hooked(layer) and "forward" not in vars(layer)


def is_long_conv(layer: Any) -> bool:
    """As the position embedding's 128 taps are, for which the libraries have no good kernels."""
    return is_plain(layer) and layer.kernel_size[0] >= _LEAST_LONG_TAPS and layer.stride == (1,)
