"""Running a ported model through captured graphs or the compiler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..backends import Backend, backend_of
from ..log import logger
from ..models.attention import FUSED_SDPA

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
    def best_for(cls, backend: Backend, training: bool = True) -> "Execution":
        """Graphs in a card's lazy mode, the compiler in its eager mode, and plain calls elsewhere."""
        return cls(backend.lazy and training, backend.lazy, compiled=backend.needs_static_shapes and not backend.lazy)

    @property
    def replays_inference(self) -> bool:
        """Whether inference is captured or compiled."""
        return self.inference_graphs or self.compiled

    def is_static_on(self, backend: Backend) -> bool:
        """Whether batches should come in a few shapes."""
        return backend.needs_static_shapes or self.training_graphs or self.inference_graphs

    def describe(self, backend: Backend) -> str:
        phases = ["training"] * self.training_graphs + ["inference"] * self.inference_graphs
        if phases:
            return f"{backend.device.type.upper()} graphs for {' and '.join(phases)}"
        return "torch.compile" if self.compiled else "no graphs"


class _Forward(nn.Module):
    """What is captured. The bridge's wrappers cannot be undone, so they get this module and not the user's.

    Autocast is entered inside: around a capture it would also apply to the backward pass.
    """

    def __init__(self, model: Any, device_type: str, bf16_autocast: bool) -> None:
        super().__init__()
        self.model, self.device_type, self.bf16_autocast = model, device_type, bf16_autocast
        self.fixed_inputs = dict(model.fixed_inputs)

    def forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        with torch.autocast(self.device_type, torch.bfloat16, enabled=self.bf16_autocast):
            # The class's forward: the instance's may be the runner itself.
            return dict(type(self.model).forward(self.model, **inputs, **self.fixed_inputs, return_dict=True))


@dataclass
class _Phase:
    """Training or inference: its graphs, and the shapes that it has met."""

    name: str
    graphed: bool
    forward: Callable[..., Any] | None = None
    parameters: list[tuple[Any, ...]] = field(default_factory=list)
    """The state of the parameters that `forward` was made for."""
    shapes: set[str] = field(default_factory=set)
    warmed_up: bool = False


class StaticRunner:
    """Calls a `StaticHead` as `execution` says, and hides the aliasing of graph inputs and outputs."""

    is_runner = True

    def __init__(self, model: Any, execution: Execution) -> None:
        self.model, self.execution = model, execution
        self.backend = backend_of(next(model.parameters()))
        self.is_static = execution.is_static_on(self.backend)
        self._plain = self._new_forward()
        self._ungraphed = self.backend.compiled(self._new_forward()) if execution.compiled else self._plain
        self._training = _Phase("training", execution.training_graphs)
        self._inference = _Phase("inference", execution.inference_graphs)

    def __call__(self, **inputs: Any) -> Any:
        """The model's output, in at least fp32 under autocast, for inputs that are on its device."""
        # Order and every Python value are part of a graph's key, so only what the model reads goes in.
        inputs = {name: inputs[name] for name in self.model.input_names if inputs.get(name) is not None}
        late_loss = "labels" in inputs and self.is_static and not self.model.loss_is_static()
        outputs = self._run({name: value for name, value in inputs.items() if not (late_loss and name == "labels")})
        if self.execution.bf16_autocast:
            outputs = tree_map_only(Tensor, Tensor.float, outputs)
        if late_loss:
            outputs["loss"] = self.model.loss_from_logits(outputs["logits"], inputs)
        return self.model.output_class(**outputs)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Serve the model's own forward for a while, so that wrappers such as DDP stay outside the graphs."""
        previous = vars(self.model).get("forward")
        self.model.forward = self
        try:
            yield
        finally:
            if previous is None:
                del self.model.forward
            else:
                self.model.forward = previous

    @contextmanager
    def warming_up(self, training: bool) -> Iterator[None]:
        """Inside, new shapes are expected and no random number is used up; afterwards, a new shape is warned about."""
        phase = self._training if training else self._inference
        phase.warmed_up = False
        with self.backend.restoring_random_state():
            yield
        phase.warmed_up = True

    def describe(self, with_loss: bool) -> str:
        """The device, mode, precision and kernels in use, in one line."""
        model, backend = self.model, self.backend
        precision = "bfloat16 autocast" if self.execution.bf16_autocast else str(model.dtype).removeprefix("torch.")
        attention = model.config._attn_implementation
        if attention == FUSED_SDPA:
            attention = backend.describe_attention(model.kernel_options)
            if "Fused" in attention and any(getattr(module, "learns_its_mask", False) for module in model.modules()):
                attention += ", but torch SDPA wherever the position bias needs a gradient"
        line = f"Running on {backend.name} in {precision}, {self.execution.describe(backend)}; attention: {attention}"
        return f"{line}; {loss}" if with_loss and (loss := model.describe_loss(backend)) else line

    def _run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        # A graph fixes both dropout and autograd as they were at capture, so a mixed state gets none.
        if not self.is_static or self.model.training != torch.is_grad_enabled():
            return self._plain(inputs)
        phase = self._training if self.model.training else self._inference
        forward = self._graphs_for(phase) if phase.graphed else self._ungraphed
        self._note_shape(phase, inputs)
        # A replay overwrites the tensors of the capturing call, and returns the same buffers each time.
        return _cloned(forward(_cloned(inputs))) if phase.graphed else forward(inputs)

    def _graphs_for(self, phase: _Phase) -> Callable[..., Any]:
        """The phase's graphs. They hold the parameters' buffers and know which get a gradient: a change voids them."""
        training = phase is self._training
        parameters = [(self.backend.identity(p), training and p.requires_grad) for p in self.model.parameters()]
        if phase.forward is not None and parameters != phase.parameters:
            logger.info("The parameters, or which of them train, changed: capturing %s graphs anew.", phase.name)
            phase.forward, phase.shapes, phase.warmed_up = None, set(), False
        if phase.forward is None:
            module, limit = self._new_forward(), self.execution.max_graphs
            if training:
                phase.forward = self.backend.training_graphs(module, limit)
            else:
                phase.forward = self.backend.inference_graphs(module, limit, self.execution.free_intermediates)
            phase.parameters = parameters
        return phase.forward

    def _note_shape(self, phase: _Phase, inputs: dict[str, Any]) -> None:
        shape = ", ".join(f"{k} {list(v.shape) if isinstance(v, Tensor) else v}" for k, v in inputs.items())
        if shape in phase.shapes:
            return
        phase.shapes.add(shape)
        if phase.graphed and len(phase.shapes) > self.execution.max_graphs:
            limit = self.execution.max_graphs
            logger.warning("All %d %s graphs are taken, so this shape runs without one: %s.", limit, phase.name, shape)
        elif phase.warmed_up:
            logger.warning("Compiling a new %s shape after warm-up: %s.", phase.name, shape)

    def _new_forward(self) -> _Forward:
        return _Forward(self.model, self.backend.device.type, self.execution.bf16_autocast)


def _cloned(tensors: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(Tensor, lambda tensor: tensor.clone(memory_format=torch.contiguous_format), tensors)
