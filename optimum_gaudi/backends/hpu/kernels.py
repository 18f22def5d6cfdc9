"""Gaudi's fused kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import Kernels
from ..options import KernelOptions
from ..torch_ctc import torch_ctc_loss
from .bridge import find_kernel

_HIDDEN = -1e9


def fused_mask(mask: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """The one form that Intel tests in training and in inference: additive, finite, and with every row."""
    mask = mask.float().clamp(min=_HIDDEN) if mask.is_floating_point() else torch.where(mask, 0.0, _HIDDEN)
    return (mask.expand(rows, -1, -1, -1) if mask.ndim == 4 else mask).to(dtype).contiguous()


class HpuKernels(Kernels):
    has_fused_attention = True
    has_one_channel_gradient = False

    def __init__(self, first_generation: bool) -> None:
        self._why_no_kernel = "first-generation Gaudi" if first_generation else "the bridge lacks the fused kernel"
        self._fused_sdpa = None if first_generation else find_kernel("kernels", "FusedSDPA")
        self._fused_ctc: Any = None if first_generation else find_kernel("kernels", "CTCLoss")
        self.fused_adamw = find_kernel("optimizers", "FusedAdamW")
        self.fused_clip_norm = find_kernel("normalization", "FusedClipNorm")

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
        mask = None if mask is None else fused_mask(mask, len(query), dtype)
        needs_gradient = query.requires_grad or key.requires_grad or value.requires_grad
        softmax_mode = "fast" if options.fast_softmax and not needs_gradient else "None"
        return self._fused_sdpa.apply(query, key, value, mask, dropout, causal, scale, softmax_mode, options.recompute)

    def ctc_loss(
        self, log_probs: Tensor, targets: Tensor, frames: Tensor, tokens: Tensor, blank: int, options: KernelOptions
    ) -> Tensor:
        if not self.can_capture_ctc(options):
            # The card's own F.ctc_loss bakes the lengths into a recipe: one compilation per batch.
            on_host = (log_probs.cpu(), targets.cpu(), frames.cpu(), tokens.cpu())
            return torch_ctc_loss(*on_host, blank).to(log_probs.device)
        # Raising would need a host read, so an id that escaped the host's check shows as a NaN loss.
        in_range = targets < log_probs.shape[-1]
        batch = (log_probs.contiguous(), torch.where(in_range, targets, int(blank == 0)), frames.long(), tokens.long())
        return torch.where(in_range.all(-1), self._fused_ctc.apply(*batch, blank, "none", False), torch.nan)

    def gumbel_noise(self, like: Tensor) -> Tensor:
        # `exponential_` is not among the card's documented kernels.
        return -(-torch.rand_like(like).clamp(1e-20, 1 - 1e-7).log()).log()

    def can_capture_ctc(self, options: KernelOptions) -> bool:
        return self._fused_ctc is not None and options.fused_ctc

    def describe_attention(self, options: KernelOptions) -> str:
        if self._fused_sdpa is None:
            return f"torch SDPA ({self._why_no_kernel})"
        name = "FusedSDPA with recompute" if options.recompute else "FusedSDPA"
        return f"{name}, fast softmax in inference" if options.fast_softmax else name

    def describe_ctc(self, options: KernelOptions) -> str:
        if self.can_capture_ctc(options):
            return "fused"
        return f"torch, on the host ({self._why_no_kernel if options.fused_ctc else 'fused kernel switched off'})"
