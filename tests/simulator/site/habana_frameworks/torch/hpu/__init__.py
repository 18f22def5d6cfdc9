"""`torch.hpu`. As in the real bridge, there is no `empty_cache`."""

from contextlib import nullcontext

import torch
from simulated_gaudi.card import DocumentedError, card
from simulated_gaudi.settings import GENERATION, MEMORY

from . import metrics, random
from .graphs import HPUGraph, ModuleCacher, graph, make_graphed_callables, wrap_in_hpu_graph
from .random import get_rng_state, get_rng_state_all, manual_seed, manual_seed_all, set_rng_state, set_rng_state_all

__all__ = [
    "HPUGraph",
    "ModuleCacher",
    "get_rng_state",
    "get_rng_state_all",
    "graph",
    "make_graphed_callables",
    "manual_seed",
    "manual_seed_all",
    "metrics",
    "random",
    "set_rng_state",
    "set_rng_state_all",
    "wrap_in_hpu_graph",
]

_switches = {"recompute_sdp": True}


class Stream:
    """The compiler looks this class up. The simulated card has one stream."""


class Event:
    """Likewise."""


def is_available():
    return GENERATION != "none"


def device_count():
    return int(is_available())


def current_device():
    return 0


def set_device(device):
    if (device if isinstance(device, int) else torch.device(device).index) not in (None, 0):
        raise DocumentedError("a process sees its one card as index 0")


def device(index):
    return nullcontext()


def init():
    card.initialized = True


def is_initialized():
    return card.initialized


def __getattr__(name):
    if name != "_initialized":  # Gradient checkpointing keeps the card's random state only if this is true.
        raise AttributeError(name)
    return card.initialized


def get_device_name(device=None):
    init()
    return GENERATION if is_available() else ""


def is_bf16_supported():
    return True


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def _is_in_bad_fork():
    return False


def synchronize():
    card.launch()


def enable_dynamic_shape():
    card.dynamic_shapes = True


def disable_dynamic_shape():
    card.dynamic_shapes = False


def get_dynamic_shape_status():
    return card.dynamic_shapes


def enable_recompute_sdp(enabled):
    _switches["recompute_sdp"] = enabled


def recompute_sdp_enabled():
    return _switches["recompute_sdp"]


def memory_stats(device=None):
    in_use, peak = torch.ops.simulated_gaudi.memory()
    return {"Limit": MEMORY, "InUse": in_use, "MaxInUse": peak}


def memory_allocated(device=None):
    return memory_stats()["InUse"]


def max_memory_allocated(device=None):
    return memory_stats()["MaxInUse"]


def reset_peak_memory_stats(device=None):
    torch.ops.simulated_gaudi.reset_peak()
