"""HPU graphs. A replay runs the recorded operations on the recorded buffers, and none of the caller's Python."""

import copy
import functools
import inspect
from collections import UserDict
from contextlib import contextmanager

import torch
from simulated_gaudi.card import DocumentedError, card, host_random_state
from simulated_gaudi.settings import is_lazy
from torch import Tensor


class HPUGraph:
    def __init__(self):
        if not is_lazy():
            raise DocumentedError("HPU graphs need lazy mode (PT_HPU_LAZY_MODE=1)")
        self._tape = []

    def capture_begin(self, dry_run=False):
        if card.tape is not None:
            raise DocumentedError("a capture is already running")
        card.launch()
        card.tape, card.dry_run, card.dynamic_shapes = self._tape, dry_run, False
        self._host_state = host_random_state()

    def capture_end(self):
        card.launch()  # If this fails, the capture stays open.
        card.tape, card.dry_run = None, False
        if host_random_state() != self._host_state:
            card.unverified("a random draw on the host during capture would be frozen into the graph")

    def replay(self, asynchronous=False):
        card.launch()
        card.dynamic_shapes = False
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operation in self._tape:
                operation()

    def reset(self):
        """Ends the capture in progress, whichever graph's it is, and says nothing."""
        card.events["graph freed"] += 1
        self._tape, card.tape = [], None

    def __del__(self):
        if hasattr(self, "_tape"):
            self.reset()


@contextmanager
def graph(hpu_graph, stream=None, dry_run=False):
    hpu_graph.capture_begin(dry_run)
    try:
        yield
    finally:
        hpu_graph.capture_end()


def _key(value):
    """Shapes, layouts, autocast and Python values. Not dtypes, devices or the values in tensors."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset(), torch.is_autocast_enabled("hpu")
    if isinstance(value, UserDict):
        card.unverified("a UserDict's tensors are not copied into the graph, so they would be frozen")
        return tuple(value)
    if isinstance(value, dict):
        return _key(list(value.items()))
    return tuple(map(_key, value)) if isinstance(value, list | tuple) else hash(value)


def _replace_tensors(value, function):
    if isinstance(value, dict):
        twin = copy.copy(value)
        for name, item in value.items():
            twin[name] = _replace_tensors(item, function)
        return twin
    if isinstance(value, list | tuple):
        return type(value)(_replace_tensors(item, function) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def _tensors(value):
    found = []
    _replace_tensors(value, lambda tensor: found.append(tensor) or tensor)
    return tuple(found)


def _with_tensors(template, tensors):
    remaining = iter(tensors)
    return _replace_tensors(template, lambda _: next(remaining))


def _overwrite(buffers, values):
    with torch.no_grad():
        for buffer, value in zip(buffers, values, strict=True):
            buffer.data.copy_(value)


def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    original, cache = module.forward, {}

    @functools.wraps(original)
    def forward(*args, bypass_hpu_graphs=False, warmup_mode=False, cache_tensors_list=None, **kwargs):
        key = _key((args, kwargs))
        if bypass_hpu_graphs or (key not in cache and len(cache) == max_graphs):
            card.events["uncaptured"] += 1
            return original(*args, **kwargs)
        if key not in cache:
            recorded = HPUGraph()
            recorded.capture_begin(dry_run or disable_tensor_cache)
            outputs = original(*args, **kwargs)  # If this raises, the capture stays open.
            recorded.capture_end()
            cache[key] = recorded, _tensors((args, kwargs)), outputs
            card.events["capture"] += 1
            return outputs
        recorded, inputs, outputs = cache[key]
        _overwrite(inputs, _tensors((args, kwargs)))
        recorded.replay()
        card.events["replay"] += 1
        return outputs

    module.forward, module.clear_cache, module.clear_inputs = forward, cache.clear, lambda: None
    return module


def _capture_with_backward(function, inputs, parameters, allow_unused_input):
    """A differentiable function of `inputs` that replays `function`, whose result is a tuple of tensors."""
    sources = [tensor for tensor in inputs + parameters if tensor.requires_grad]
    forward_graph, backward_graph = HPUGraph(), HPUGraph()
    with graph(forward_graph):
        outputs = function(*inputs)
    differentiable = [output for output in outputs if output.requires_grad]
    incoming = [torch.zeros_like(output) for output in differentiable]
    with graph(backward_graph):
        found = torch.autograd.grad(differentiable, sources, incoming, allow_unused=True)
        if not allow_unused_input and any(gradient is None for gradient in found):
            raise DocumentedError("a trainable parameter was not used in the graph; set allow_unused_input=True")
        found = iter([torch.zeros_like(s) if g is None else g for s, g in zip(sources, found, strict=True)])
    gradients = [next(found) if tensor.requires_grad else None for tensor in inputs + parameters]
    card.events["capture"] += 1

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            _overwrite(inputs, tensors[: len(inputs)])
            forward_graph.replay()
            card.events["replay"] += 1
            return tuple(output.detach() for output in outputs)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, *grads):
            _overwrite(incoming, [grad for grad, output in zip(grads, outputs, strict=True) if output.requires_grad])
            backward_graph.replay()
            return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    return lambda *tensors: Replay.apply(*tensors, *parameters)


def make_graphed_callables(
    callables,
    sample_args,
    warmups=0,
    allow_unused_input=False,
    asynchronous=False,
    disable_tensor_cache=False,
    dry_run=False,
):
    if not all(isinstance(argument, Tensor) for argument in sample_args):
        raise DocumentedError("sample_args must be a tuple of tensors")
    is_module = isinstance(callables, torch.nn.Module)
    if is_module and (callables._forward_hooks or callables._forward_pre_hooks or callables._backward_hooks):
        raise DocumentedError("modules must not have hooks when they are graphed")
    parameters = tuple(callables.parameters()) if is_module else ()
    template = []

    def flat(*args):
        template.append(callables(*args))
        return _tensors(template[0])

    replay = _capture_with_backward(flat, tuple(sample_args), parameters, allow_unused_input)
    return lambda *args: _with_tensors(template[0], replay(*args))


class ModuleCacher:
    def __init__(self, max_graphs=10):
        self.max_graphs = max_graphs

    def __call__(
        self,
        model,
        use_lfu=False,
        inplace=True,
        allow_unused_input=False,
        asynchronous=False,
        have_grad_accumulation=False,
        log_frequency=100,
        verbose=False,
        disable_tensor_cache=False,
        dry_run=False,
    ):
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise DocumentedError("apply ModuleCacher before DistributedDataParallel")
        signature = inspect.signature(model.forward)
        if any(p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY) for p in signature.parameters.values()):
            raise DocumentedError("forward may have neither *args nor positional-only parameters")
        if use_lfu or have_grad_accumulation:
            raise NotImplementedError("the simulated card has neither use_lfu nor have_grad_accumulation")
        model = model if inplace else copy.copy(model)
        frozen, cache = copy.copy(model), {}
        defaults = {name: p.default for name, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}

        def capture(arguments):
            holder = torch.nn.Module()
            holder.model = frozen
            holder.forward = lambda *tensors: frozen(**_with_tensors(arguments, tensors))
            return make_graphed_callables(holder, _tensors(arguments), allow_unused_input=allow_unused_input)

        def forward(*args, **kwargs):
            arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
            key = _key(arguments)
            fits = key in cache or len(cache) < self.max_graphs
            if not (is_lazy() and model.training and torch.is_grad_enabled() and fits):
                card.events["uncaptured"] += 1
                return model.orig_forward(*args, **kwargs)
            if key not in cache:
                cache[key] = capture(arguments)
            return cache[key](*_tensors(arguments))

        model.orig_forward, model.forward = model.forward, forward
        return model
