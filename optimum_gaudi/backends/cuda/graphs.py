"""One CUDA graph for each shape of a module's inputs.

torch's `make_graphed_callables` serves one shape and keeps a set of gradients for it, which autograd then adopts and
the next replay overwrites. Here all shapes share one memory pool and one set of gradients, and autograd gets copies.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ...errors import UsageError

Replay = Callable[[], Any]


def check_graphs_on(device: torch.device) -> None:
    if device.type != "cuda":
        raise UsageError(f"--cuda_graphs needs a CUDA device, but this run is on {device.type.upper()}. Drop the flag.")
    if device.index not in (None, torch.cuda.current_device()):
        raise UsageError(f"CUDA graphs run on the current device. Call torch.cuda.set_device({device.index}) first.")


class InferenceGraphs:
    """A result is valid until the next call, whatever its shape."""

    def __init__(self, module: nn.Module, max_graphs: int) -> None:
        self._module, self._max_graphs = module, max_graphs
        self._pool = torch.cuda.graph_pool_handle()
        self._shapes: dict[Any, tuple[Any, Replay] | None] = {}

    def __call__(self, *args: Any) -> Any:
        leaves, structure = tree_flatten(args)
        key = (structure, *((each.shape, each.dtype) if isinstance(each, Tensor) else each for each in leaves))
        if key not in self._shapes:
            # A shape's first call is plain: cuDNN and cuBLAS cannot set themselves up during a capture.
            if len(self._shapes) < self._max_graphs:
                self._shapes[key] = None
            return self._module(*args)
        if (captured := self._shapes[key]) is None:
            with _outside_inference_mode():
                inputs = tree_map_only(Tensor, torch.clone, args)
                captured = self._shapes[key] = inputs, self._capture(inputs)
        for buffer, given in zip(_tensors(captured[0]), _tensors(leaves), strict=True):
            buffer.copy_(given)
        return captured[1]()

    def _capture(self, inputs: tuple[Any, ...]) -> Replay:
        with _capturing(self._pool) as graph:
            outputs = self._module(*inputs)

        def replay() -> Any:
            graph.replay()
            return outputs

        return replay


class TrainingGraphs(InferenceGraphs):
    """Forward and backward. Gradients reach the parameters, and not the inputs."""

    def __init__(self, module: nn.Module, max_graphs: int) -> None:
        super().__init__(module, max_graphs)
        self._trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self._gradients = [torch.empty_like(each) for each in self._trained.values()]
        self._latest: list[Any] = [None]

    def _capture(self, inputs: tuple[Any, ...]) -> Replay:
        # Stand-ins: a parameter's own node in the autograd graph may belong to another stream, as under DDP.
        leaves: dict[str, Tensor] = {name: nn.Parameter(each.detach()) for name, each in self._trained.items()}
        with _capturing(self._pool) as forward:
            outputs, structure = tree_flatten(torch.func.functional_call(self._module, leaves, inputs))
        places = [place for place, each in enumerate(outputs) if isinstance(each, Tensor) and each.requires_grad]
        results = [outputs[place] for place in places]
        incoming = [torch.empty_like(each) for each in results]
        with _capturing(self._pool) as backward, torch.autocast("cuda", enabled=False):
            found = torch.autograd.grad(results, list(leaves.values()), incoming, allow_unused=True)
            used = [index for index, gradient in enumerate(found) if gradient is not None]
            gradients = [self._gradients[index] for index in used]
            torch._foreach_copy_(gradients, [found[index] for index in used])

        step = _Step(forward, backward, [each.detach() for each in results], incoming, gradients, self._latest)
        trained, constants = list(self._trained.values()), tree_map_only(Tensor, Tensor.detach, outputs)

        def replay() -> Any:
            replayed = dict(zip(places, _Replayed.apply(step, *(trained[index] for index in used)), strict=True))
            return tree_unflatten([replayed.get(place, each) for place, each in enumerate(constants)], structure)

        return replay


class _Step(NamedTuple):
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    results: Sequence[Tensor]
    incoming: list[Tensor]
    gradients: list[Tensor]
    latest: list[Any]
    """Holds the token of the one forward pass, of any shape, whose activations are in the pool."""


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, *parameters: Tensor) -> tuple[Tensor, ...]:
        step.forward.replay()
        ctx.step = step
        ctx.token = step.latest[0] = object()
        return tuple(each.detach() for each in step.results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        step = ctx.step
        if step.latest[0] is not ctx.token:
            raise UsageError(
                "CUDA graphs keep the activations of one forward pass for one backward pass, and this step needs "
                "more. Drop --cuda_graphs."
            )
        step.latest[0] = None
        torch._foreach_copy_(step.incoming, list(incoming))
        step.backward.replay()
        return None, *torch._foreach_mul(step.gradients, 1)  # Copies, in a few launches.


@contextmanager
def _capturing(pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    graph = torch.cuda.CUDAGraph()
    # An enclosing autocast would share its lowered weights between the graph and other calls.
    torch.clear_autocast_cache()
    try:
        # Other threads go on using the device: the loader pins memory, and NCCL polls.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            yield graph
    finally:
        torch.clear_autocast_cache()


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """Or a later call outside that mode could not update the graph's buffers."""
    with_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
