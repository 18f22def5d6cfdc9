"""The one step that makes a model fast for inference: a copy of it in which the heavy layers are swapped."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import backend_of
from ..backends.layers import is_gelu, is_hooked, is_plain
from ..errors import UsageError
from ..models.attention import MultiHead
from ..models.port import Ported
from .float_layers import FloatLayers, shallow_copy, swap_light_layer

_SAMPLED_VALUES, _MOST_DISTANCES = 61, 1024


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
            swap = partial(self._swap_heavy, _join(path, name), layer, gelu, dtype, name in module.distance_layers)
            if is_plain(layer) and (found := self._swapped(layer, swap, (gelu, dtype), earlier)):
                changes |= {name: found, activation: nn.Identity()} if gelu else {name: found}
        for name in module.light_layers if isinstance(module, Ported) else ():
            layer = getattr(module, name)
            if is_plain(layer) and (found := self._swapped(layer, partial(swap_light_layer, layer), (), earlier)):
                changes[name] = found
        attention = self._swaps.swap_attention(attention_name(path)) if isinstance(module, MultiHead) else None
        if not (changes or attention):
            return module
        copy = shallow_copy(module)
        copy._modules = module._modules | changes
        if attention:
            copy.attention_kernel = attention
        return copy

    def _swap_heavy(self, name: str, layer: Any, gelu: bool, dtype: torch.dtype, of_distances: bool) -> Any:
        swapped: Any = self._swaps.swap_layer(name, layer, gelu, dtype)
        if swapped and of_distances and backend_of(layer.weight).is_synchronous:  # A card's graphs hold no such table.
            swapped.forward = _remembering(swapped.forward)
        return swapped

    def _swapped(
        self, layer: nn.Module, swap: Callable[[], nn.Module | None], settings: Any, earlier: dict[nn.Module, Any]
    ) -> nn.Module | None:
        state, found = earlier.pop(layer, (None, None))
        if found is None or state != (settings, _state_of(layer)):
            found = None  # Its memory goes first.
            if (found := swap()) is None:
                return None
            state = settings, _state_of(layer)
        self.layers[layer] = state, found
        return found


def _remembering(multiply: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Keeps the widest table of distances. Its rows are computed each by itself, so its middle is any narrower one."""
    widest = torch.empty(1, 0, device="cpu")

    def table(positions: Tensor) -> Tensor:
        nonlocal widest
        if (spare := (known := widest).shape[1] - positions.shape[1]) >= 0:
            return known[:, spare // 2 : spare // 2 + positions.shape[1]]
        if (found := multiply(positions)).shape[1] <= _MOST_DISTANCES:
            widest = found
        return found

    return table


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
