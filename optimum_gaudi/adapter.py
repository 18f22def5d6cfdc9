"""Swapping stock transformers models for their ports."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from .compat import attention_of, drop_hub_kernels, set_attention, supports_sdpa, warn_if_untested
from .errors import UsageError
from .models.attention import check_attention, default_attention, register_attention
from .models.port import Port, Ported, ported_modules
from .models.registry import PORTS

Model = TypeVar("Model", bound=nn.Module)

_stock_constructors: dict[Any, Callable[..., None]] = {}


def adapt_transformers_to_gaudi(*, exact_padding: bool = True) -> None:
    """Swap every supported model that is built from now on, however it is built. Other models stay stock.

    With `exact_padding=False`, padded batches give stock's results instead of those of each clip alone.
    """
    warn_if_untested()
    register_attention()
    restore_transformers()
    for port in PORTS.values():
        for model_class in port.models:
            # The class object stays, so names that were imported earlier are covered too.
            _stock_constructors[model_class] = model_class.__init__
            model_class.__init__ = _swapping(model_class.__init__, port, exact_padding)  # type: ignore[method-assign]


def restore_transformers() -> None:
    """Build stock models again. Models that were already swapped stay swapped."""
    while _stock_constructors:
        model_class, constructor = _stock_constructors.popitem()
        model_class.__init__ = constructor


def transformers_is_adapted() -> bool:
    return bool(_stock_constructors)


def adapt_model(model: Model, *, exact_padding: bool = True) -> Model:
    """Swap `model` in place and return it. Raises ValueError if it holds no supported model."""
    backbones = _backbones(model)
    if not backbones:
        raise UsageError(
            f"{type(model).__name__} has no Gaudi port. Supported model types: {', '.join(PORTS)}. "
            "Use the model as it is, without adapt_model."
        )
    warn_if_untested()
    register_attention()
    for backbone, _ in backbones:
        check_attention(attention_of(backbone.config))
    drop_hub_kernels(model)
    for backbone, port in backbones:
        # What transformers gives a model that asked for nothing.
        unasked = "sdpa" if supports_sdpa(backbone) else "eager"
        if not isinstance(backbone, Ported) and attention_of(backbone.config) == unasked:
            set_attention(backbone.config, default_attention())
        _swap(backbone, port, exact_padding)
    return model


def ensure_adapted(model: nn.Module) -> None:
    """Swap `model` if it is supported and still stock. An adapted model keeps its options."""
    if not ported_modules(model) and _backbones(model):
        adapt_model(model)


def _backbones(model: nn.Module) -> list[tuple[Any, Port]]:
    """The supported models in `model`, outermost first. A head without a port still has a backbone with one."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    return [(module, port) for module in modules for port in PORTS.values() if port.covers(module)]


def _swap(model: nn.Module, port: Port, exact_padding: bool) -> None:
    port.swap(model)
    for module in ported_modules(model):
        module.exact_padding = exact_padding


def _swapping(constructor: Callable[..., None], port: Port, exact_padding: bool) -> Callable[..., None]:
    @functools.wraps(constructor)
    def construct_and_swap(self: nn.Module, config: Any, *args: Any, **kwargs: Any) -> None:
        # A subclass with a forward of its own expects stock children. Its backbone is swapped by itself.
        if not port.covers(self):
            return constructor(self, config, *args, **kwargs)
        check_attention(wanted := attention_of(config) or default_attention())
        # A stock class without SDPA refuses every name but this one.
        set_attention(config, wanted if supports_sdpa(self) else "eager")
        constructor(self, config, *args, **kwargs)
        set_attention(config, wanted)
        _swap(self, port, exact_padding)

    return construct_and_swap
