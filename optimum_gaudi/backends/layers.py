"""Which layers a kernel may compute from their weights, without calling them."""

from typing import Any

import torch.nn.functional as F
from torch import nn

_LEAST_LONG_TAPS = 16


def is_hooked(module: Any) -> bool:
    naming = int(getattr(module, "names_hook", False))  # Gaudi's lazy mode gives each module a pair, to name its work.
    hooked = len(module._forward_hooks) > naming or len(module._forward_pre_hooks) > naming
    hooked = hooked or module._backward_hooks or module._backward_pre_hooks
    return bool(hooked or nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def is_plain(layer: Any) -> bool:
    """Whether it is a linear layer, convolution or LSTM, and no more. LoRA, hooks and quantised weights are more."""
    if type(layer).forward is nn.Conv1d.forward:
        if layer.padding_mode != "zeros" or isinstance(layer.padding, str) or layer.dilation != (1,):
            return False
    elif type(layer).forward not in (nn.Linear.forward, nn.LSTM.forward):
        return False
    ordinary = all(map(_is_ordinary, layer.parameters()))
    return ordinary and not is_hooked(layer) and "forward" not in vars(layer)


def _is_ordinary(parameter: nn.Parameter) -> bool:
    """In Gaudi's lazy mode, `Module.to` gives parameters a class of the bridge's, which changes no value."""
    return type(parameter) is nn.Parameter or type(parameter).__name__ == "HabanaParameterWrapper"


def is_gelu(activation: Any) -> bool:
    """transformers' module for the exact one."""
    return (
        isinstance(activation, nn.Module) and getattr(activation, "act", None) is F.gelu and not is_hooked(activation)
    )


def is_long_conv(layer: Any) -> bool:
    """As the position embedding's 128 taps are, for which the libraries have no good kernels."""
    return is_plain(layer) and layer.kernel_size[0] >= _LEAST_LONG_TAPS and layer.stride == (1,)
