"""Running a ported model as its plan says. Everything that is captured or compiled goes through here."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..log import logger
from ..temporary import temporarily
from .plan import ExecutionPlan
from .preparation import Preparation

_PREPARING = threading.Lock()
_CARD = threading.RLock()
_IN_USE: WeakKeyDictionary["Runner", Any] = (
    WeakKeyDictionary()
)  # Not attributes, which would keep a runner from being copied.


class _Call(nn.Module):
    """What is captured. The bridge's wrappers cannot be undone, so they get this module and not the user's."""

    def __init__(self, function: Callable[..., Any], model: nn.Module | None) -> None:
        super().__init__()
        self.function, self.model = function, model

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


@dataclass
class _Phase:
    """Training or inference: its graphs, and the shapes that it has met."""

    name: str
    graphed: bool
    calls: dict[Any, Any] = field(default_factory=dict)
    parameters: dict[Any, Tensor] = field(default_factory=dict)
    """Those that `calls` were made for, by their state. They are held, so that no other takes one's identity."""
    shapes: set[str] = field(default_factory=set)
    warmed_up: bool = False


class Runner:
    """Calls a `StaticHead`, and hides the aliasing of graph inputs and outputs."""

    is_runner = True

    def __init__(self, model: Any, plan: ExecutionPlan) -> None:
        self.model, self.plan, self.backend = model, plan, plan.backend
        self._preparation = Preparation(plan.layers)
        self._training = _Phase("training", plan.training_graphs)
        self._inference = _Phase("inference", plan.inference_graphs)

    def __call__(self, **inputs: Any) -> Any:
        return self.forward(self.model, inputs)

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        """The output of the model or its prepared copy, in at least fp32 under autocast, for inputs on its device."""
        # Order and every Python value are part of a graph's key, so only what the model reads goes in.
        inputs = {name: inputs[name] for name in model.input_names if inputs.get(name) is not None}
        late_loss = "labels" in inputs and self.plan.is_static and not model.loss_is_static()
        outputs = self._run(
            model, {name: each for name, each in inputs.items() if not (late_loss and name == "labels")}
        )
        if self.plan.bf16_autocast:
            outputs = tree_map_only(Tensor, Tensor.float, outputs)
        if late_loss:
            outputs["loss"] = model.loss_from_logits(outputs["logits"], inputs)
        return model.output_class(**outputs)

    def prepare(self, autocast: torch.dtype | None = None, afresh: bool = False) -> Any:
        """The model for inference, with its weights as they are now. `afresh` keeps nothing that was made from them."""
        with _PREPARING:
            if afresh:
                self._preparation.layers.clear()
            before = {layer for _, layer in self._preparation.layers.values()}
            prepared = self._preparation(self.model, autocast or self.model.dtype)
            if afresh or before != {layer for _, layer in self._preparation.layers.values()}:
                self._inference.calls.clear()
        return prepared

    def stateful(self, key: Any, make_state: Callable[[], Any], *methods: str) -> tuple[Any, ...]:
        """An object whose `methods` update its tensors in place, and then those methods, each as one graph."""
        calls = self._calls_of(self._inference)
        if key not in calls:
            if not self.plan.is_static:
                calls.clear()  # Making one costs less than keeping it.
            with torch.inference_mode(False):  # Or a later call outside that mode could not update the tensors.
                state = make_state()
            calls[key] = (
                state,
                *(self._replayed(_Call(getattr(state, name), None), self._inference) for name in methods),
            )
        return calls[key]

    def drop_inference_graphs(self) -> None:
        self._inference = _Phase("inference", self.plan.inference_graphs)

    def exclusive(self) -> AbstractContextManager[Any]:
        """For one thread at a time. Calls share buffers, and on a card a capture takes in whatever any thread runs."""
        return _CARD if self.plan.is_static else _IN_USE.setdefault(self, threading.RLock())

    def installed(self) -> AbstractContextManager[None]:
        """Serve the model's own forward for a while, so that wrappers such as DDP stay outside the graphs."""
        return temporarily(self.model, "forward", self)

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
        plan, kernels = self.plan, self.model.describe_kernels(self.backend, with_loss)
        precision = "bfloat16 autocast" if plan.bf16_autocast else str(self.model.dtype).removeprefix("torch.")
        if plan.layers and plan.layers.precision:
            precision = f"{plan.layers.precision}{plan.layers.describe()}, the rest in {precision}"
        return f"Running on {self.backend.name} in {precision}, {plan.describe()}; {kernels}"

    def _run(self, model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        forward = partial(_forward, model, self.backend.device.type, self.plan.bf16_autocast, dict(model.fixed_inputs))
        # A graph fixes both dropout and autograd as they were at capture, so a mixed state gets none.
        if not self.plan.is_static or model.training != torch.is_grad_enabled():
            return forward(inputs)
        phase = self._training if model.training else self._inference
        if "forward" not in (calls := self._calls_of(phase)):
            calls["forward"] = self._replayed(_Call(forward, model), phase, self.plan.free_intermediates)
        self._note_shape(phase, inputs)
        # A replay overwrites the tensors of the capturing call, and returns the same buffers each time.
        return _cloned(calls["forward"](_cloned(inputs))) if phase.graphed else calls["forward"](inputs)

    def _calls_of(self, phase: _Phase) -> dict[Any, Any]:
        """Graphs hold the parameters' buffers and know which get a gradient, so a change voids them."""
        training, identity = phase is self._training, self.backend.identity
        parameters = {(identity(each), training and each.requires_grad): each for each in self.model.parameters()}
        if phase.calls and parameters.keys() != phase.parameters.keys():
            if phase.graphed:
                logger.info("The parameters, or which of them train, changed: capturing %s graphs anew.", phase.name)
            phase.calls, phase.shapes, phase.warmed_up = {}, set(), False
        phase.parameters = parameters
        return phase.calls

    def _replayed(self, call: _Call, phase: _Phase, free_intermediates: bool = False) -> Callable[..., Any]:
        if not phase.graphed:
            return self.backend.compiled(call) if self.plan.compiled else call
        if phase is self._training:
            return self.backend.training_graphs(call, self.plan.max_graphs)
        return self.backend.inference_graphs(call, self.plan.max_graphs, free_intermediates)

    def _note_shape(self, phase: _Phase, inputs: dict[str, Any]) -> None:
        shape = ", ".join(f"{k} {list(v.shape) if isinstance(v, Tensor) else v}" for k, v in inputs.items())
        if shape in phase.shapes:
            return
        phase.shapes.add(shape)
        if phase.graphed and len(phase.shapes) > (limit := self.plan.max_graphs):
            logger.warning("All %d %s graphs are taken, so this shape runs without one: %s.", limit, phase.name, shape)
        elif phase.warmed_up:
            logger.warning("Compiling a new %s shape after warm-up: %s.", phase.name, shape)


def _forward(model: Any, device_type: str, bf16: bool, fixed: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    # Autocast is entered inside the graph: around a capture it would also apply to the backward pass.
    with torch.autocast(device_type, torch.bfloat16, enabled=bf16):
        # The class's forward: the instance's may be the runner itself.
        return dict(type(model).forward(model, **inputs, **fixed, return_dict=True))


def _cloned(tensors: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(Tensor, lambda tensor: tensor.clone(memory_format=torch.contiguous_format), tensors)
