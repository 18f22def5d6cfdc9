"""How a model is run. It is decided once, and passed on as a value."""

from dataclasses import dataclass

from ..backends import Backend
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

    @property
    def is_static(self) -> bool:
        """Whether batches should come in a few shapes."""
        return self.backend.needs_static_shapes or self.training_graphs or self.inference_graphs

    def describe(self) -> str:
        graphed = {"training": self.training_graphs, "inference": self.inference_graphs}
        if phases := [phase for phase in graphed if graphed[phase]]:
            return f"{self.backend.device.type.upper()} graphs for {' and '.join(phases)}"
        return "torch.compile" if self.compiled else "no graphs"
