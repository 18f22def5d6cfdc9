"""What the bridge changes in torch itself."""

import enum
import functools

import torch
from simulated_gaudi.card import card
from simulated_gaudi.settings import is_lazy
from torch.utils._pytree import tree_leaves


class ProfilerActivity(enum.Enum):
    CPU = 1
    CUDA = 2
    HPU = 3


def install():
    # Host memory needs no pinning here, and a Python device has no allocator for it.
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor
    # The engine's thread for this device would call back into Python while the interpreter shuts down.
    torch.autograd.set_multithreading_enabled(False)
    _replace_profiler()
    _replace_manual_seed()
    if is_lazy():
        torch.nn.modules.module.register_module_module_registration_hook(_name_child)
        _share_weights()
    else:
        _restrict_saving()


class HabanaParameterWrapper(torch.nn.Parameter):
    """What `Module.to` makes of every parameter in lazy mode, before it moves any."""


def _share_weights():
    move = torch.nn.Module.to

    @functools.wraps(move)
    def to(module, *args, **kwargs):
        for parameter in module.parameters():
            parameter.__class__ = HabanaParameterWrapper
        return move(module, *args, **kwargs)

    torch.nn.Module.to = to


def _restrict_saving():
    """Only lazy mode has a `torch.save` that first copies each tensor to the host."""
    save = torch.save

    @functools.wraps(save)
    def restricted(saved, *args, **kwargs):
        if any(isinstance(each, torch.Tensor) and not each.is_cpu and each.ndim > 2 for each in tree_leaves(saved)):
            card.unverified("a convolution's tensors may lie permuted on the card, and torch.save then fails")
        return save(saved, *args, **kwargs)

    torch.save = restricted


def _name_child(parent, name, child):
    if child is not None and not getattr(child, "names_hook", False):
        child.custom_name, child.names_hook = name, True
        child.register_forward_pre_hook(_no_change)
        child.register_forward_hook(_no_change)


def _no_change(*_):
    return None


def _replace_manual_seed():
    seed_all = torch.manual_seed

    @functools.wraps(seed_all)
    def manual_seed(seed):
        card.compiled_generators.clear()
        return seed_all(seed)

    torch.manual_seed = manual_seed


def _replace_profiler():
    host_only = [torch.profiler.ProfilerActivity.CPU]

    class Recorder(torch.autograd.profiler.profile):
        def export_chrome_trace(self, path):  # torch 2.13 passes it more.
            super().export_chrome_trace(path)
            card.events["trace"] += 1

    class profile(torch.profiler.profile):
        def __init__(self, *, activities=(), debug_activities=None, **options):
            if not all(isinstance(activity, ProfilerActivity) for activity in activities):
                raise TypeError("activities must be the bridge's ProfilerActivity: look it up after the import")
            super().__init__(activities=host_only, **options)

    torch.profiler.profile, torch.profiler.ProfilerActivity = profile, ProfilerActivity
    torch.autograd.profiler.profile = Recorder
