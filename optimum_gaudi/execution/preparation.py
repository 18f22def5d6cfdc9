"""The one step that makes a model fast for inference: a copy of it in which the heavy layers are swapped."""

from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..backends.layers import is_hooked, is_plain
from ..models.port import Ported
from .precisions import PRECISIONS

_SAMPLED_VALUES = 61


class Preparation:
    """Leaves the model as it is. The copy shares every weight and module that no swap touches."""

    def __init__(self, precision: str) -> None:
        self._swap_layer = import_module(PRECISIONS[precision].layers, __package__).swap_layer
        self.layers: dict[nn.Module, tuple[Any, nn.Module]] = {}
        """For each layer that is swapped: the state that it had then, and what stands in for it."""

    @torch.no_grad()
    def __call__(self, model: Any, dtype: torch.dtype) -> Any:
        """The copy of `model` as it is now, computing in `dtype`. Only a layer that has changed is made anew."""
        earlier, self.layers = self.layers, {}

        def swapped(layer: nn.Module, gelu: bool) -> nn.Module | None:
            state, found = earlier.pop(layer, (None, None))
            if found is None or state != (gelu, dtype, _state_of(layer)):
                found = None  # Its memory goes first.
                if (found := self._swap_layer(layer, gelu, dtype)) is None:
                    return None
                state = gelu, dtype, _state_of(layer)
            self.layers[layer] = state, found
            return found

        def prepared(module: Any) -> Any:
            # A hook must get the module that it was put on.
            children = {name: child for name, child in module.named_children() if not is_hooked(child)}
            changes = {name: new for name, child in children.items() if (new := prepared(child)) is not child}
            for name, activation in module.heavy_layers if isinstance(module, Ported) else ():
                gelu = activation is not None and _is_gelu(getattr(module, activation))
                if is_plain(layer := getattr(module, name)) and (found := swapped(layer, gelu)):
                    changes |= {name: found, activation: nn.Identity()} if gelu else {name: found}
            if not changes:
                return module
            copy = shallow_copy(module)
            copy._modules = module._modules | changes
            return copy

        return prepared(model)


def shallow_copy(module: nn.Module) -> Any:
    """With the same weights and hooks. `copy.copy` refuses a weight norm."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    return copy


def _is_gelu(activation: Any) -> bool:
    """transformers' module for the exact one."""
    return (
        isinstance(activation, nn.Module) and getattr(activation, "act", None) is F.gelu and not is_hooked(activation)
    )


def _state_of(layer: nn.Module) -> list[tuple[Any, ...]]:
    """Changes when the weights do. Writing through `.data`, as peft's merge does, shows only in their values."""
    return [
        (
            each.data_ptr(),
            None if each.is_inference() else each._version,
            each.detach().reshape(-1)[:: max(each.numel() // _SAMPLED_VALUES, 1)].tolist(),
        )
        for each in layer.parameters()
    ]
