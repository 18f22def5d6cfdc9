"""The backend interface, implemented in plain PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .options import KernelOptions
from .torch_ctc import torch_ctc_loss

Activation = Callable[[Tensor], Tensor] | None


class Backend:
    """Kernels and execution that any device has."""

    lazy = False
    """Whether operations queue up until `mark_step`. Only then can a card capture graphs."""
    needs_static_shapes = False
    """Whether each new shape costs a compilation."""
    compile_backend = "inductor"
    compiled_graphs_keep_random_state = False
    """Whether they have state that `random_state` does not hold, and that only `torch.manual_seed` resets."""
    batch_seconds = 8.0
    """Padded audio that one inference batch should hold. Beyond it a CPU only loses cache."""
    has_fused_attention = False
    """Whether `attention` is a kernel that "sdpa" asks to avoid, and not just the best way to that result."""
    has_one_process = False
    """Whether a second process would find the device taken."""

    def __init__(self, device_type: str) -> None:
        self.device = torch.device(device_type)

    @property
    def name(self) -> str:
        return self.device.type.upper()

    def has_native_bf16(self) -> bool:
        return False

    # Kernels

    def frames_per_pass(self, dtype: torch.dtype) -> int | None:
        """How many frames a feature encoder that needs no gradient should make at a time, if not all."""
        return None

    def keeping(self, kept: dict[Any, Any]) -> AbstractContextManager[None]:
        """Inside, weights do not change, so kernels may store their own forms of them in `kept`."""
        return nullcontext()

    def linear(self, hidden: Tensor, layers: Sequence[Any], activation: Activation = None) -> Sequence[Tensor]:
        """The result of each of `layers` on `hidden`."""
        return [layer(hidden) if activation is None else activation(layer(hidden)) for layer in layers]

    def convolve(self, hidden: Tensor, layer: Any, activation: Activation = None) -> Tensor:
        return layer(hidden) if activation is None else activation(layer(hidden))

    def bmm(self, left: Tensor, right: Tensor, activation: Activation = None) -> Tensor:
        return torch.bmm(left, right) if activation is None else activation(torch.bmm(left, right))

    def conv1d(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        """Unpadded convolution of `[B, C, T]` that keeps a channels-last layout, which `F.conv1d` would copy."""
        return F.conv2d(hidden.unsqueeze(2), weight.unsqueeze(2), bias, stride=(1, stride)).squeeze(2)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        dropout: float,
        scale: float | None,
        causal: bool,
        options: KernelOptions,
    ) -> Tensor:
        """Attention over `[B, H, T, D]`; `mask` is additive, or boolean with True for "attend"."""
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale)

    def ctc_loss(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Tensor,
        target_lengths: Tensor,
        blank: int,
        options: KernelOptions,
    ) -> Tensor:
        """Loss per row `[B]` for fp32 `log_probs` `[T, B, V]`. Every row must be alignable and not empty."""
        return torch_ctc_loss(log_probs, targets, input_lengths, target_lengths, blank)

    def gumbel_noise(self, like: Tensor) -> Tensor:
        """The draw that `F.gumbel_softmax` makes."""
        return -torch.empty_like(like, memory_format=torch.contiguous_format).exponential_().log()

    def can_capture_ctc(self, options: KernelOptions) -> bool:
        """Whether `ctc_loss` may be part of a captured or compiled graph."""
        return True

    def describe_attention(self, options: KernelOptions) -> str:
        return "torch SDPA"

    def describe_ctc(self, options: KernelOptions) -> str:
        return "torch"

    def fused_adamw(self) -> Any | None:
        """The device's own AdamW class, if it has one."""
        return None

    def fused_clip_norm(self) -> Any | None:
        """The device's own class for clipping gradients, if it has one."""
        return None

    # Execution

    def set_dynamic_shapes(self, enabled: bool) -> None:
        """Let the device's compiler generalise over shapes, where it can."""

    def random_state(self) -> Tensor:
        """The state of the generator that the device's tensors draw from."""
        return torch.get_rng_state()

    def set_random_state(self, state: Tensor) -> None:
        torch.set_rng_state(state)

    @contextmanager
    def restoring_random_state(self) -> Iterator[None]:
        """Inside, no random number is used up, on the device or on the host."""
        state = self.random_state()
        try:
            with torch.random.fork_rng(devices=[]):
                yield
        finally:
            self.set_random_state(state)

    def mark_step(self) -> None:
        """Launch the operations queued so far, where they queue."""

    def synchronize(self) -> None:
        """Wait until the device has finished its work."""

    def identity(self, parameter: Tensor) -> tuple[Any, ...]:
        """While this stays the same, a graph that reads `parameter` stays valid."""
        return id(parameter), parameter.dtype

    def compiled(self, module: nn.Module) -> Callable[..., Any]:
        """`module`, compiled once per shape."""
        compiled = torch.compile(module, backend=self.compile_backend, dynamic=False)
        # By default the compiler gives up after 8 shapes, counted over every model in the process.
        limit = torch._dynamo.config.accumulated_cache_size_limit

        def run(*args: Any) -> Any:
            with torch._dynamo.config.patch(cache_size_limit=limit):
                return compiled(*args)

        return run

    def training_graphs(self, module: nn.Module, max_graphs: int) -> Callable[..., Any]:
        """`module`, with forward and backward captured once per shape. In a card's lazy mode, and on CUDA."""
        raise NotImplementedError(f"{self.name} captures no graphs")

    def inference_graphs(self, module: nn.Module, max_graphs: int, free_intermediates: bool) -> Callable[..., Any]:
        """`module`, with forward captured once per shape. In a card's lazy mode, and on CUDA."""
        raise NotImplementedError(f"{self.name} captures no graphs")

    # Observation

    def counters(self) -> dict[str, float]:
        """Memory, compilations and CPU fallbacks so far, where the device counts them."""
        return {}

    def describe_memory(self) -> str:
        return "memory is not counted"

    def describe_hardware(self) -> str:
        return self.name

    def reset_peak_memory(self) -> int:
        """Start `peak_memory` afresh where that is possible. Returns the bytes that it starts from."""
        return 0

    def peak_memory(self) -> int:
        return 0

    def versions(self) -> dict[str, str]:
        """The versions of the device's own software."""
        return {}

    def profiler(self, folder: Path, record_shapes: bool, with_stack: bool) -> Any:
        """A profiler that writes its trace into `folder` when it is stopped."""
        # Looked up now: the Gaudi bridge replaces both classes when it loads.
        kinds = dict.fromkeys(["CPU", self.device.type.upper()])
        return torch.profiler.profile(
            activities=[getattr(torch.profiler.ProfilerActivity, kind) for kind in kinds],
            on_trace_ready=self.trace_writer(folder),
            record_shapes=record_shapes,
            with_stack=with_stack,
        )

    def trace_writer(self, folder: Path) -> Callable[[Any], None]:
        return torch.profiler.tensorboard_trace_handler(str(folder))
