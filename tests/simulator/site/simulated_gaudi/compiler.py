"""The torch.compile backend "hpu_backend": traces forward and backward ahead of time, then runs the traces."""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from .card import DocumentedError, card
from .settings import is_lazy

_OPTIONS = {
    "force_static_compile",
    "use_eager_fallback",
    "keep_input_mutations",
    "inference",
    "decomposition_mode",
    "use_compiled_recipes",
    "discard_frozen_params",
}


def hpu_backend(graph, example_inputs, options=None):
    if is_lazy():
        raise DocumentedError("torch.compile needs eager mode (PT_HPU_LAZY_MODE=0)")
    if unknown := set(options or ()) - _OPTIONS:
        raise DocumentedError(f"hpu_backend has no option {sorted(unknown)}")
    card.events["dynamo_graph"] += 1
    return aot_autograd(fw_compiler=_runnable, keep_inference_input_mutations=True)(graph, example_inputs)


def _runnable(traced, _):
    # torch traces the results of an "hpu" as contiguous, but the CPU kernels here keep their inputs' strides.
    for node in traced.graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default
    traced.recompile()
    draws = any(map(_is_random, traced.graph.nodes))
    forward = _with_its_own_generator(traced.forward) if draws else traced.forward

    copied = sum(node.args[0].meta["val"].numel() for node in traced.graph.nodes if _copies_an_input_back(node))

    def launch(*args):
        card.runs_compiled = True
        card.events["elements copied back"] += copied
        try:
            return forward(*args)
        finally:
            card.runs_compiled = False

    return make_boxed_func(launch)


def _copies_an_input_back(node):
    """A write to an input becomes a new tensor and a copy. The bridge undoes that for two operators, on no view."""
    if node.target != torch.ops.aten.copy_.default:
        return False
    target, source = node.args[:2]
    while source.target in (torch.ops.aten.index_copy.default, torch.ops.aten.add.Tensor):
        source = source.args[0]
    return source is not target


def _is_random(node):
    if str(node.target) == "hpu.sdpa.default":
        return node.args[4] > 0  # Its dropout.
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _with_its_own_generator(run):
    """The first launch takes a seed from the host's generator. Only `torch.manual_seed` makes it take another."""

    def launch(*args):
        if run not in card.compiled_generators:
            card.compiled_generators[run] = torch.Generator().manual_seed(int(torch.randint(2**31 - 1, ())))
        shared, card.generator = card.generator, card.compiled_generators[run]
        try:
            return run(*args)
        finally:
            card.generator = shared

    return launch
