"""The one step that makes a model fast for inference: a copy of it in which the heavy layers are swapped."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..backends.layers import is_gelu, is_hooked, is_plain
from ..errors import UsageError
from ..models.attention import MultiHead
from ..models.port import Ported
from .float_layers import FloatLayers, shallow_copy

_SAMPLED_VALUES = 61


class Preparation:
    """Leaves the model as it is. The copy shares every weight and module that no swap touches."""

    def __init__(self, swaps: FloatLayers | None = None) -> None:
        self._swaps = swaps or FloatLayers()
        self.layers: dict[nn.Module, tuple[Any, nn.Module]] = {}
        """For each layer that is swapped: the state that it had then, and what stands in for it."""

    @torch.no_grad()
    def __call__(self, model: Any, dtype: torch.dtype) -> Any:
        """The copy of `model` as it is now, computing in `dtype`. Only a layer that has changed is made anew."""
        if self._swaps.precision:
            _refuse_wrapped_layers(model, self._swaps.precision)
        earlier, self.layers = self.layers, {}
        return self._prepared("", model, dtype, earlier)

    def _prepared(self, path: str, module: Any, dtype: torch.dtype, earlier: dict[nn.Module, Any]) -> Any:
        """A method, since a local function that calls itself would keep the layers until the collector runs."""
        changes = {}
        for name, child in module.named_children():
            # A hook must get the module that it was put on.
            if not is_hooked(child) and (new := self._prepared(_join(path, name), child, dtype, earlier)) is not child:
                changes[name] = new
        for name, activation in module.heavy_layers if isinstance(module, Ported) else ():
            gelu, layer = activation is not None and is_gelu(getattr(module, activation)), getattr(module, name)
            if is_plain(layer) and (found := self._swapped(_join(path, name), layer, gelu, dtype, earlier)):
                changes |= {name: found, activation: nn.Identity()} if gelu else {name: found}
        attention = self._swaps.swap_attention(attention_name(path)) if isinstance(module, MultiHead) else None
        if not (changes or attention):
            return module
        copy = shallow_copy(module)
        copy._modules = module._modules | changes
        if attention:
            copy.attention_kernel = attention
        return copy

    def _swapped(
        self, name: str, layer: nn.Module, gelu: bool, dtype: torch.dtype, earlier: dict[nn.Module, Any]
    ) -> nn.Module | None:
        state, found = earlier.pop(layer, (None, None))
        if found is None or state != (gelu, dtype, _state_of(layer)):
            found = None  # Its memory goes first.
            if (found := self._swaps.swap_layer(name, layer, gelu, dtype)) is None:
                return None
            state = gelu, dtype, _state_of(layer)
        self.layers[layer] = state, found
        return found


def _refuse_wrapped_layers(model: Any, precision: str) -> None:
    """They must be called as they are, and so would silently stay in floating point."""
    hooked = tuple(f"{name}." for name, module in model.named_modules() if name and is_hooked(module))
    for name, layer in heavy_layers(model):
        if not is_plain(layer) or name.startswith(hooked):
            raise UsageError(f"{name} has LoRA or a hook, so it cannot run in {precision}. Merge or remove that first.")


def heavy_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules():
        for name, _ in module.heavy_layers if isinstance(module, Ported) else ():
            yield _join(path, name), getattr(module, name)


def attention_name(path: str) -> str:
    """Of the attention between the projections of the module at `path`."""
    return _join(path, "sdpa")


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _state_of(layer: nn.Module) -> list[tuple[Any, ...]]:
    """Changes when the weights do. Writing through `.data`, as peft's merge does, shows only in their values.

    Those are read on the host alone: a card would have to stop for it.
    """
    return [
        (
            each.data_ptr() if each.is_cpu else id(each),
            None if each.is_inference() else each._version,
            each.is_cpu and each.detach().reshape(-1)[:: max(each.numel() // _SAMPLED_VALUES, 1)].tolist(),
        )
        for each in layer.parameters()
    ]
