"""Kernels and graph capture on a Gaudi card."""

import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import UsageError
from ..base import Backend
from ..options import KernelOptions
from ..torch_ctc import torch_ctc_loss
from .bridge import bridge, bridge_versions, find_kernel
from .graphs import InferenceGraphs, TrainingGraphs

_HIDDEN = -1e9
# Under optimum-habana's names.
_MEMORY_COUNTERS = {
    "memory_allocated (GB)": "InUse",
    "max_memory_allocated (GB)": "MaxInUse",
    "total_memory_available (GB)": "Limit",
}


class HpuBackend(Backend):
    needs_static_shapes = has_fused_attention = has_one_process = True
    compile_backend = "hpu_backend"

    def __init__(self, device_type: str) -> None:
        super().__init__(device_type)
        if os.environ.get("QUANT_CONFIG"):
            raise UsageError("QUANT_CONFIG asks for FP8, which is not supported. Unset it to run in bf16.")
        self._hpu = bridge("hpu")
        self._core = bridge("core")
        self.lazy = bool(bridge("utils.internal").is_lazy())
        self.compiled_graphs_keep_random_state = not self.lazy
        self._generation: str = self._hpu.get_device_name()
        first_generation = self._generation == "GAUDI"
        self._why_no_kernel = "first-generation Gaudi" if first_generation else "the bridge lacks the fused kernel"
        self._fused_sdpa = None if first_generation else find_kernel("kernels", "FusedSDPA")
        self._fused_ctc = None if first_generation else find_kernel("kernels", "CTCLoss")

    @property
    def name(self) -> str:
        return f"HPU ({self._generation}, {'lazy' if self.lazy else 'eager'} mode)"

    def has_native_bf16(self) -> bool:
        return True

    def conv1d(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        # The graph compiler chooses layouts itself.
        return F.conv1d(hidden, weight, bias, stride)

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
        # The kernel gives a mask no gradient.
        if self._fused_sdpa is None or (mask is not None and mask.requires_grad):
            return super().attention(query, key, value, mask, dropout, scale, causal, options)
        # The kernel is on no autocast list and takes one dtype.
        dtype = torch.get_autocast_dtype("hpu") if torch.is_autocast_enabled("hpu") else query.dtype
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if mask is not None:
            # The one form that Intel tests in training and in inference: additive, finite, and with every row.
            mask = mask.float().clamp(min=_HIDDEN) if mask.is_floating_point() else torch.where(mask, 0.0, _HIDDEN)
            mask = (mask.expand(len(query), -1, -1, -1) if mask.ndim == 4 else mask).to(dtype).contiguous()
        needs_gradient = query.requires_grad or key.requires_grad or value.requires_grad
        softmax_mode = "fast" if options.fast_softmax and not needs_gradient else "None"
        return self._fused_sdpa.apply(query, key, value, mask, dropout, causal, scale, softmax_mode, options.recompute)

    def ctc_loss(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Tensor,
        target_lengths: Tensor,
        blank: int,
        options: KernelOptions,
    ) -> Tensor:
        if self._fused_ctc is None or not options.fused_ctc:
            # The card's own F.ctc_loss bakes the lengths into a recipe: one compilation per batch.
            on_host = (log_probs.cpu(), targets.cpu(), input_lengths.cpu(), target_lengths.cpu())
            return torch_ctc_loss(*on_host, blank).to(log_probs.device)
        # Raising would need a host read, so an id that escaped the host's check shows as a NaN loss.
        in_range = targets < log_probs.shape[-1]
        targets = torch.where(in_range, targets, int(blank == 0))
        losses = self._fused_ctc.apply(
            log_probs.contiguous(), targets, input_lengths.long(), target_lengths.long(), blank, "none", False
        )
        return torch.where(in_range.all(-1), losses, torch.nan)

    def gumbel_noise(self, like: Tensor) -> Tensor:
        # `exponential_` is not among the card's documented kernels.
        return -(-torch.rand_like(like).clamp(1e-20, 1 - 1e-7).log()).log()

    def can_capture_ctc(self, options: KernelOptions) -> bool:
        return self._fused_ctc is not None and options.fused_ctc

    def describe_attention(self, options: KernelOptions) -> str:
        if self._fused_sdpa is None:
            return f"torch SDPA ({self._why_no_kernel})"
        return (
            "FusedSDPA" + " with recompute" * options.recompute + ", fast softmax in inference" * options.fast_softmax
        )

    def describe_ctc(self, options: KernelOptions) -> str:
        if self.can_capture_ctc(options):
            return "fused"
        return f"torch, on the host ({self._why_no_kernel if options.fused_ctc else 'fused kernel switched off'})"

    def fused_adamw(self) -> Any | None:
        return find_kernel("optimizers", "FusedAdamW")

    def fused_clip_norm(self) -> Any | None:
        return find_kernel("normalization", "FusedClipNorm")

    def set_dynamic_shapes(self, enabled: bool) -> None:
        if self.lazy:
            (self._hpu.enable_dynamic_shape if enabled else self._hpu.disable_dynamic_shape)()

    def random_state(self) -> Tensor:
        self.mark_step()  # Queued operations have yet to draw.
        return self._hpu.get_rng_state()

    def set_random_state(self, state: Tensor) -> None:
        self.mark_step()
        self._hpu.set_rng_state(state)

    def mark_step(self) -> None:
        if self.lazy:  # In eager mode the call only logs a warning.
            self._core.mark_step()

    def synchronize(self) -> None:
        self.mark_step()
        self._hpu.synchronize()

    def training_graphs(self, module: nn.Module, max_graphs: int) -> Callable[..., Any]:
        return TrainingGraphs(module, max_graphs, self.restoring_random_state)

    def inference_graphs(self, module: nn.Module, max_graphs: int, free_intermediates: bool) -> Callable[..., Any]:
        return InferenceGraphs(module, max_graphs, free_intermediates)

    def counters(self) -> dict[str, float]:
        memory, metric = self._hpu.memory_stats(), bridge("hpu.metrics").metric_global
        counters = {name: round(memory[key] / 2**30, 2) for name, key in _MEMORY_COUNTERS.items()}
        for name, key in (("graph_compilations", "graph_compilation"), ("cpu_fallbacks", "cpu_fallback")):
            if (found := metric(key)) is not None:
                counters[name] = dict(found.stats())["TotalNumber"]
        return counters

    def describe_memory(self) -> str:
        memory = self._hpu.memory_stats()
        return "{:.2f} GB in use, peak {:.2f} of {:.0f}".format(*(memory[k] / 2**30 for k in _MEMORY_COUNTERS.values()))

    def reset_peak_memory(self) -> int:
        self._hpu.reset_peak_memory_stats()
        return self._hpu.memory_allocated()

    def peak_memory(self) -> int:
        return self._hpu.max_memory_allocated()

    def versions(self) -> dict[str, str]:
        return bridge_versions()

    def trace_writer(self, folder: Path) -> Callable[[Any], None]:
        def write(profile: Any) -> None:
            # torch's own handler passes the bridge's profiler an argument that it does not take.
            folder.mkdir(parents=True, exist_ok=True)
            name = f"{socket.gethostname()}_{os.getpid()}.{time.time_ns()}.pt.trace.json"
            profile.profiler.export_chrome_trace(str(folder / name))

        return write
