"""How a model is run. It is decided once, and passed on as a value."""

from dataclasses import dataclass

import torch

from ..backends import Backend, select_backend
from ..backends.cuda import check_graphs_on
from ..errors import UsageError
from .float_layers import FloatLayers

DEFAULT_MAX_GRAPHS = 32


@dataclass(frozen=True)
class ExecutionPlan:
    backend: Backend
    training_graphs: bool = False
    inference_graphs: bool = False
    compiled: bool = False
    bf16_autocast: bool = False
    layers: FloatLayers | None = None
    """What the heavy layers become for inference. By default they keep the model's own floating point."""
    max_graphs: int = DEFAULT_MAX_GRAPHS
    """Shapes to keep a graph for, in training and in inference each."""
    free_intermediates: bool = False
    """Inference graphs give up their intermediate tensors between replays."""

    @classmethod
    def best_for(cls, backend: Backend, training: bool = True) -> "ExecutionPlan":
        """Graphs in a card's lazy mode, the compiler in its eager mode, and plain calls elsewhere."""
        compiled = backend.needs_static_shapes and not backend.lazy
        return cls(backend, backend.lazy and training, backend.lazy, compiled)

    @classmethod
    def for_inference(cls, device: torch.device, graphs: bool, cuda_graphs: bool) -> "ExecutionPlan":
        backend = select_backend(device.type)
        if not cuda_graphs:
            return cls.best_for(backend, training=False) if graphs else cls(backend)
        if not graphs:
            raise UsageError("--cuda_graphs and --no_graphs contradict each other. Drop one of them.")
        check_graphs_on(device)
        return cls(backend, inference_graphs=True)

    @property
    def is_static(self) -> bool:
        """Whether batches should come in a few shapes."""
        return self.backend.needs_static_shapes or self.training_graphs or self.inference_graphs

    def describe(self) -> str:
        graphed = {"training": self.training_graphs, "inference": self.inference_graphs}
        if phases := [phase for phase in graphed if graphed[phase]]:
            return f"{self.backend.device.type.upper()} graphs for {' and '.join(phases)}"
        return "torch.compile" if self.compiled else "no graphs"
