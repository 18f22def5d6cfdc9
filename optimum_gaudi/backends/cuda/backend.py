"""The backend interface on CUDA."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..base import Backend
from ..kernels import Kernels
from ..layers import is_long_conv
from ..monitor import Monitor
from ..options import KernelOptions
from . import long_conv
from .graphs import InferenceGraphs, TrainingGraphs

# Not cuDNN's attention, which builds a kernel for each new shape.
_ATTENTION_KERNELS = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


def choose_gpu(local_rank: int) -> None:
    """Processes share a GPU if there are more of them."""
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())


class CudaKernels(Kernels):
    def attention(self, *args: Any, **kwargs: Any) -> Tensor:
        kernels = [] if torch.compiler.is_compiling() else [kernel for kernel, on in _ATTENTION_KERNELS.items() if on()]
        with sdpa_kernel(kernels) if kernels else nullcontext():
            return super().attention(*args, **kwargs)

    def long_conv1d(self, hidden: Tensor, layer: Any) -> Tensor:
        return long_conv.conv1d(hidden, layer) if is_long_conv(layer) and not torch.jit.is_tracing() else layer(hidden)

    def can_capture_ctc(self, options: KernelOptions) -> bool:
        return False  # The kernel takes its lengths from the host.


class CudaMonitor(Monitor):
    def describe_memory(self) -> str:
        return f"{torch.cuda.memory_reserved() / 2**30:.1f} GB reserved"

    def describe_hardware(self) -> str:
        return torch.cuda.get_device_name()

    def peak_memory(self) -> int:
        # Not what is allocated: a graph's intermediates count as free between its replays.
        return torch.cuda.max_memory_reserved()


class CudaBackend(Backend):
    kernels, monitor = CudaKernels(), CudaMonitor()
    batch_seconds = 320.0

    def has_native_bf16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def forbid_tf32(self) -> None:
        """For the process: torch has no narrower switch. Its matmuls are in full precision unless a user says so."""
        torch.backends.cudnn.allow_tf32 = False

    def environments(self) -> list[dict[str, str]]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else map(str, range(torch.cuda.device_count()))
        return [{"CUDA_VISIBLE_DEVICES": name.strip()} for name in names]

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def send(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.pin_memory().to(device, non_blocking=True)

    def fetch_later(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        event = torch.cuda.current_stream(tensors[0].device).record_event()

        def fetch() -> list[Tensor]:
            event.synchronize()
            return copies

        return fetch

    def identity(self, parameter: Tensor) -> tuple[Any, ...]:
        return *super().identity(parameter), parameter.data_ptr()

    def training_graphs(self, module: nn.Module, max_graphs: int) -> Callable[..., Any]:
        return TrainingGraphs(module, max_graphs)

    def inference_graphs(self, module: nn.Module, max_graphs: int, free_intermediates: bool) -> Callable[..., Any]:
        return InferenceGraphs(module, max_graphs)
