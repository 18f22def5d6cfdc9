"""What the loops around a decoder's step share: its state's graphs, and the count of steps and reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .runner import Runner

STEPS_PER_READ = 8
DOES_NOT_ADVANCE = "The decoder's replayed step does not advance. Add --no_graphs, and run the doctor."


@dataclass
class Counts:
    steps: int = 0
    reads: int = 0
    slot_steps: int = 0
    busy_slot_steps: int = 0


class Stepper:
    """Good while the runner is held exclusively. It shares its buffers and graphs with the next of the same `key`."""

    def __init__(
        self, runner: Runner, key: Any, make: Callable[[], Any], graphs: Sequence[str], counts: Counts
    ) -> None:
        self._backend, self.is_static, self.counts = runner.backend, runner.plan.is_static, counts
        self.state, *calls = runner.stateful(key, make, *graphs)
        self._graphs = dict(zip(graphs, calls, strict=True))

    @torch.no_grad()
    def launch(self, graph: str, *inputs: Tensor) -> Tensor:
        # Copies, as a later replay overwrites the tensors that were captured.
        device, layout = self.state.model.device, torch.contiguous_format
        output = self._graphs[graph](*(each.to(device, copy=True, memory_format=layout) for each in inputs))
        self._backend.mark_step()
        return output
