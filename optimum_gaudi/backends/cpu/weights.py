"""Keeping a kernel's own form of a layer's weights for as long as they do not change."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_KEPT: ContextVar[dict[Any, Any] | None] = ContextVar("kept", default=None)


@contextmanager
def keeping(store: dict[Any, Any]) -> Iterator[None]:
    if is_keeping():
        yield
        return
    for key in [key for key, (stamp, _) in store.items() if stamp != _stamp(key[0])]:
        del store[key]
    token = _KEPT.set(store)
    try:
        yield
    finally:
        _KEPT.reset(token)


def is_keeping() -> bool:
    return _KEPT.get() is not None


def kept(layers: Sequence[Any], dtype: torch.dtype, make: Callable[[], Any]) -> Any:
    """The result of `make`, which inside `keeping` runs only once. Its name tells one form from another."""
    store, key = _KEPT.get(), (tuple(layers), dtype, make.__qualname__)
    if store is not None and key in store:
        return store[key][1]
    with torch.no_grad():
        made = make()
    if store is not None:
        store[key] = _stamp(layers), made
    return made


def cast(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Weight and bias. Resolves a weight norm."""
    return layer.weight.detach().to(dtype), None if layer.bias is None else layer.bias.detach().to(dtype)


def as_matrix(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A convolution's weight as `[outputs, taps * C]`, and its bias."""
    weight, bias = cast(layer, dtype)
    return weight.mT.flatten(1), bias


def _stamp(layers: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Changes when the weights do. Writing through `.data`, as peft's merge does, shows only in their values."""
    return [
        (
            each.data_ptr(),
            None if each.is_inference() else each._version,
            each.detach().reshape(-1)[:: max(each.numel() // 61, 1)].tolist(),
        )
        for layer in layers
        for each in layer.parameters()
    ]
