"""A device: how it runs work, and its `kernels` and `monitor`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UsageError
from .fp8 import Fp8Kernels
from .kernels import Kernels
from .monitor import Monitor


class Backend:
    kernels = Kernels()
    monitor = Monitor()
    lazy = False
    """Whether operations queue up until `mark_step`. Only then can a card capture graphs."""
    needs_static_shapes = False
    """Whether each new shape costs a compilation."""
    compiled_graphs_keep_random_state = False
    """Whether they have state that `get_rng_state` does not hold, and that only `torch.manual_seed` resets."""
    batch_seconds = 8.0
    """Padded audio that one inference batch should hold. Beyond it a CPU only loses cache."""
    is_synchronous = False
    """Whether an operation has finished when its call returns."""
    has_one_process = False
    """Whether a second process would find the device taken."""

    def __init__(self, device_type: str) -> None:
        self.device, self.name = torch.device(device_type), device_type.upper()

    def has_native_bf16(self) -> bool:
        return False

    def forbid_tf32(self) -> None:
        """From now on, compute fp32 in full where the device would round it by default."""

    def check_int8(self) -> None:
        raise UsageError(f"int8 runs on a CPU, not on {self.name}. Add --device cpu, or choose another --dtype.")

    def fp8_kernels(self, target: str | None) -> Fp8Kernels:
        """Those that compute as the generation `target` does: by default this card's, else Gaudi 2."""
        return Fp8Kernels(target or "gaudi2")

    def environments(self) -> list[dict[str, str]]:
        """For each such device of this machine, the variables that give it to a new process. None is taken for this."""
        return [{}]

    def set_dynamic_shapes(self, enabled: bool) -> None:
        """Let the device's compiler generalise over shapes, where it can."""

    def mark_step(self) -> None:
        """Launch the operations queued so far, where they queue."""

    def synchronize(self) -> None:
        """Wait until the device has finished its work."""

    def send(self, tensor: Tensor, device: torch.device) -> Tensor:
        """A copy on the device, made without waiting for the work that it has."""
        return tensor.to(device)

    def fetch_later(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        """A function that gives their copies on the host, and waits for no work that is launched after this call."""
        return lambda: [tensor.cpu() for tensor in tensors]

    @contextmanager
    def restoring_random_state(self) -> Iterator[None]:
        """Inside, no random number is used up, on the device or on the host."""
        self.mark_step()  # Queued operations have yet to draw.
        generators = [torch, torch.get_device_module(self.device)] if self.device.type != "cpu" else [torch]
        states = [each.get_rng_state() for each in generators]
        try:
            yield
            self.mark_step()
        finally:
            for each, state in zip(generators, states, strict=True):
                each.set_rng_state(state)

    def identity(self, parameter: Tensor) -> tuple[Any, ...]:
        """While this stays the same, a graph that reads `parameter` stays valid."""
        return id(parameter), parameter.dtype, parameter.device

    def compiled(self, module: nn.Module) -> Callable[..., Any]:
        """`module`, compiled once per shape. In a card's eager mode."""
        raise NotImplementedError(f"{self.name} leaves compilation to transformers")

    def training_graphs(self, module: nn.Module, max_graphs: int) -> Callable[..., Any]:
        """`module`, with forward and backward captured once per shape. In a card's lazy mode, and on CUDA."""
        raise NotImplementedError(f"{self.name} captures no graphs")

    def inference_graphs(self, module: nn.Module, max_graphs: int, free_intermediates: bool) -> Callable[..., Any]:
        """`module`, with forward captured once per shape. In a card's lazy mode, and on CUDA."""
        raise NotImplementedError(f"{self.name} captures no graphs")
