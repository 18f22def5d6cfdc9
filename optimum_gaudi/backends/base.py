"""The backend interface, implemented in plain PyTorch for the CPU and CUDA."""

import platform
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .options import KernelOptions
from .torch_ctc import torch_ctc_loss


class Backend:
    """Kernels and execution on the CPU, and on any device without a backend of its own."""

    lazy = False
    """Whether operations queue up until `mark_step`. Only then can graphs be captured."""
    needs_static_shapes = False
    """Whether each new shape costs a compilation."""
    compile_backend = "inductor"
    batch_seconds = 8.0
    """Padded audio that one inference batch should hold. Beyond it a CPU only loses cache."""

    def __init__(self, device_type: str) -> None:
        self.device = torch.device(device_type)

    @property
    def name(self) -> str:
        return self.device.type.upper()

    def has_native_bf16(self) -> bool:
        if platform.machine() in ("aarch64", "arm64"):
            return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        # oneDNN also reports bf16 on plain AVX-512, where it is emulated and several times slower than fp32.
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()

    # Kernels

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

    def can_capture_ctc(self, options: KernelOptions) -> bool:
        """Whether `ctc_loss` may be part of a captured or compiled graph."""
        return True

    def describe_attention(self, options: KernelOptions) -> str:
        return "torch SDPA"

    def describe_ctc(self, options: KernelOptions) -> str:
        return "torch"

    # Execution

    def mark_step(self) -> None:
        """Launch the operations queued so far, where they queue."""

    def synchronize(self) -> None:
        """Wait until the device has finished its work."""

    def training_graphs(self, module: nn.Module, max_graphs: int) -> Callable[..., Any]:
        """`module`, with forward and backward captured once per shape. Lazy backends only."""
        raise NotImplementedError(f"{self.name} captures no graphs")

    def inference_graphs(self, module: nn.Module, max_graphs: int, free_intermediates: bool) -> Callable[..., Any]:
        """`module`, with forward captured once per shape. Lazy backends only."""
        raise NotImplementedError(f"{self.name} captures no graphs")


class CudaBackend(Backend):
    batch_seconds = 320.0

    def has_native_bf16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def synchronize(self) -> None:
        torch.cuda.synchronize()
