"""Running a ported model through captured graphs or the compiler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .backends import Backend, backend_of
from .models.attention import FUSED_SDPA

DEFAULT_MAX_GRAPHS = 32


@dataclass(frozen=True)
class Execution:
    """How a model's forward is run."""

    training_graphs: bool = False
    inference_graphs: bool = False
    compiled: bool = False
    bf16_autocast: bool = False
    max_graphs: int = DEFAULT_MAX_GRAPHS
    """Shapes to keep a graph for, in training and in inference each."""
    free_intermediates: bool = False
    """Inference graphs give up their intermediate tensors between replays."""

    @classmethod
    def best_for(cls, backend: Backend) -> "Execution":
        """Graphs in a card's lazy mode, the compiler in its eager mode, and plain calls elsewhere."""
        return cls(backend.lazy, backend.lazy, compiled=backend.needs_static_shapes and not backend.lazy)

    @property
    def is_static(self) -> bool:
        return self.training_graphs or self.inference_graphs or self.compiled

    def describe(self) -> str:
        phases = ["training"] * self.training_graphs + ["inference"] * self.inference_graphs
        if phases:
            return f"HPU graphs for {' and '.join(phases)}"
        return "torch.compile" if self.compiled else "no graphs"


class _Forward(nn.Module):
    """What is captured. The bridge's wrappers cannot be undone, so they get this module and not the user's.

    Autocast is entered inside: around a capture it would also apply to the backward pass.
    """

    def __init__(self, model: nn.Module, device_type: str, bf16_autocast: bool) -> None:
        super().__init__()
        self.model, self.device_type, self.bf16_autocast = model, device_type, bf16_autocast

    def forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        with torch.autocast(self.device_type, torch.bfloat16, enabled=self.bf16_autocast):
            # The class's forward: the instance's may be the runner itself.
            return dict(type(self.model).forward(self.model, **inputs, return_dict=True))


class StaticRunner:
    """Calls a `StaticHead` as `execution` says, and hides the aliasing of graph inputs and outputs."""

    def __init__(self, model: Any, execution: Execution) -> None:
        self.model, self.execution = model, execution
        self.backend = backend_of(next(model.parameters()))
        self._plain = self._new_forward()
        self._training: Callable[..., Any] = self._plain
        self._inference: Callable[..., Any] = self._plain
        if execution.compiled:
            self._training = self._inference = self._compile()
        if execution.training_graphs:
            self._training = self.backend.training_graphs(self._new_forward(), execution.max_graphs)
        if execution.inference_graphs:
            self._inference = self.backend.inference_graphs(
                self._new_forward(), execution.max_graphs, execution.free_intermediates
            )

    def __call__(self, **inputs: Any) -> Any:
        """The model's output, in at least fp32 under autocast, for inputs that are on its device."""
        # Keyword order is part of a graph's key.
        inputs = {name: inputs[name] for name in sorted(inputs) if inputs[name] is not None and name != "return_dict"}
        late_loss = "labels" in inputs and not self.model.loss_is_static()
        captured = {name: value for name, value in inputs.items() if not (late_loss and name == "labels")}

        forward = self._forward_for_phase()
        if forward is self._plain or self.execution.compiled:
            outputs = forward(captured)
        else:
            # A replay overwrites the tensors of the capturing call, and returns the same buffers each time.
            outputs = _cloned(forward(_cloned(captured)))
        if self.execution.bf16_autocast:
            outputs = tree_map_only(Tensor, Tensor.float, outputs)
        if late_loss:
            outputs["loss"] = self.model.loss_from_logits(outputs["logits"], inputs)
        return self.model.output_class(**outputs)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Serve the model's own forward for a while, so that wrappers such as DDP stay outside the graphs."""
        previous = vars(self.model).get("forward")
        self.model.forward = self.__call__
        try:
            yield
        finally:
            if previous is None:
                del self.model.forward
            else:
                self.model.forward = previous

    def describe(self, with_loss: bool) -> str:
        """The device, mode, precision and kernels in use, in one line."""
        model, backend = self.model, self.backend
        precision = "bfloat16 autocast" if self.execution.bf16_autocast else str(model.dtype).removeprefix("torch.")
        attention = model.config._attn_implementation
        if attention == FUSED_SDPA:
            attention = backend.describe_attention(model.kernel_options)
        line = f"Running on {backend.name} in {precision}, {self.execution.describe()}; attention: {attention}"
        return f"{line}; CTC loss: {backend.describe_ctc(model.kernel_options)}" if with_loss else line

    def _forward_for_phase(self) -> Callable[..., Any]:
        if self.model.training != torch.is_grad_enabled():
            return self._plain  # A graph fixes both dropout and autograd as they were at capture.
        return self._training if self.model.training else self._inference

    def _new_forward(self) -> _Forward:
        return _Forward(self.model, self.backend.device.type, self.execution.bf16_autocast)

    def _compile(self) -> Callable[..., Any]:
        compiled = torch.compile(self._new_forward(), backend=self.backend.compile_backend, dynamic=False)
        # By default the compiler gives up after 8 shapes, counted over every model in the process.
        limit = torch._dynamo.config.accumulated_cache_size_limit

        def run(inputs: dict[str, Any]) -> Any:
            with torch._dynamo.config.patch(cache_size_limit=limit):
                return compiled(inputs)

        return run


def _cloned(tensors: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(Tensor, lambda tensor: tensor.clone(memory_format=torch.contiguous_format), tensors)
