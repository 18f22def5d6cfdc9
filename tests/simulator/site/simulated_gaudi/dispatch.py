"""Running each of the card's operators on the CPU kernel, and recording it while a graph is captured."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from . import operators
from .card import card
from .settings import is_lazy

aten = torch.ops.aten
_libraries = []

# torch would send these to a hook that only C++ backends have, or take them apart, before any fallback.
_EXPLICIT = (
    "convolution",
    "convolution_backward",
    "native_group_norm",
    "native_layer_norm",
    "_weight_norm_interface",
    "isfinite",
    "repeat",
    "_ctc_loss.Tensor",
)


def install():
    everything, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(run, "PrivateUse1")
    for name in _EXPLICIT:
        packet, _, overload = name.partition(".")
        library.impl(name, partial(run, getattr(getattr(aten, packet), overload or "default")), "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    library.impl("unfold", _unfold, "PrivateUse1")
    _libraries.extend([everything, library])


def run(op, *args, **kwargs):
    name = op.overloadpacket.__name__.rstrip("_")
    tensors = _tensors((args, kwargs))
    operators.check(name, args, kwargs, tensors)
    card.enqueue((op, *((tensor.shape, tensor.dtype) for tensor in tensors)))

    originals = {}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu:
            return value.clone() if card.tape is not None else value  # A graph keeps the value that it saw.
        # An empty `out=` tensor is about to be resized, which a twin cannot be.
        twin = relabel(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
        originals[id(twin)] = value
        return twin

    def to_card(value):
        if not isinstance(value, Tensor):
            return value
        if id(value) not in originals:
            return relabel(value)
        original = originals[id(value)]
        if original.shape != value.shape:
            original.set_(relabel(value))
        return original

    args, kwargs = _map(to_host, args), _map(to_host, kwargs)
    is_random = torch.Tag.nondeterministic_seeded in op.tags

    def compute():
        with card.own_randomness() if is_random else nullcontext():
            result = op(*args, **kwargs)
        for tensor in _tensors(result):
            _truncate(tensor)
        if name == "convolution_backward":
            _spoil_weight_gradient(result[1], args[1], args[4])
        return result

    first = compute()
    result = _map(to_card, first)
    if card.tape is not None:
        buffers = [relabel(tensor) for tensor in _tensors(result)]
        card.tape.append(lambda: _refill(buffers, _tensors(compute())))
    return result


def relabel(tensor):
    """The same memory on the other side: card to host, or host to card."""
    return torch.ops.simulated_gaudi.relabel.default(tensor)


def _copy(source, target, non_blocking=False):
    if target.is_cpu:
        card.host_read("a copy to the host")
        return target.copy_(relabel(source))
    if source.is_cpu:
        if source.ndim > 0:
            card.frozen_if_capturing("a tensor from the host")
        card.initialized = True
        values = source.detach().clone()
    else:
        operators.check("copy", (), {}, [source, target])
        card.enqueue(("copy", source.shape, source.dtype, target.dtype))
        values = relabel(source)
    buffer = relabel(target)
    _truncate(buffer.copy_(values))
    if card.tape is not None:
        card.tape.append(lambda: _truncate(buffer.copy_(values)))
    return target


def _spoil_weight_gradient(gradient, input, stride):
    """With one input channel and a stride, a Gaudi 2 was measured to give half of it, plus an unrelated part."""
    if card.strict and gradient is not None and input.shape[1] == 1 and max(stride) > 1:
        gradient.copy_(gradient / 2 + gradient.flatten().roll(1).view_as(gradient))


def _unfold(tensor, dim, size, step):
    if is_lazy():
        card.unverified("Tensor.unfold has no documented kernel in lazy mode")
    return torch.ops.simulated_gaudi.unfold(tensor, dim, size, step)


def _refill(buffers, values):
    for buffer, value in zip(buffers, values, strict=True):
        if buffer.data_ptr() != value.data_ptr():
            buffer.copy_(value)


def _truncate(tensor):
    if tensor.dtype == torch.int64 and operators.holds_int64_in_32_bits():
        tensor.copy_(tensor.int())
    elif tensor.dtype == torch.float64:
        tensor.copy_(tensor.float())


def _map(function, value):
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def _tensors(tree):
    found = []
    _map(lambda value: isinstance(value, Tensor) and found.append(value), tree)
    return found
