"""The kernels that differ per device, in plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .options import KernelOptions
from .torch_ctc import torch_ctc_loss

Kernel = Callable[[Tensor], Tensor]
AttentionKernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor]
"""From query, key, value, mask and scale, as `Kernels.attention` has them."""


class Kernels:
    has_fused_attention = False
    """Whether `attention` is a kernel that "sdpa" asks to avoid, and not just the best way to that result."""
    has_one_channel_gradient = True
    """Whether the weight gradient of a strided convolution with one input channel can be trusted."""
    fused_adamw: Any = None
    """The device's own AdamW class, if it has one."""
    fused_clip_norm: Any = None
    """Likewise for clipping gradients."""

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

    def prefers_transposed_keys(self, dtype: torch.dtype) -> bool:
        """Whether keys that a few queries meet again and again are best stored as `[B, H, D, T]`."""
        return False

    def conv1d(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        """Unpadded convolution of `[B, C, T]` that keeps a channels-last layout, which `F.conv1d` would copy."""
        return F.conv2d(hidden.unsqueeze(2), weight.unsqueeze(2), bias, stride=(1, stride)).squeeze(2)

    def long_conv1d(self, hidden: Tensor, layer: Any) -> Tensor:
        """`layer(hidden)`, where the filter may be as long as the position embedding's."""
        return layer(hidden)

    def gelu_of_product(self, left: Tensor, right: Tensor) -> Tensor | None:
        """`gelu(bmm(left, right))` in one pass, where there is a kernel for it."""
        return None

    def frames_per_pass(self, dtype: torch.dtype) -> int | None:
        """How many frames a feature encoder that needs no gradient should make at a time, if not all."""
        return None

    def for_inference(self, layer: Any, gelu: bool, dtype: torch.dtype) -> Kernel | None:
        """A faster form of a plain linear layer or convolution, with a GELU on request. It keeps today's weights."""
        return None

    def ctc_loss(
        self, log_probs: Tensor, targets: Tensor, frames: Tensor, tokens: Tensor, blank: int, options: KernelOptions
    ) -> Tensor:
        """Loss per row `[B]` for fp32 `log_probs` `[T, B, V]`. Every row must be alignable and not empty."""
        return torch_ctc_loss(log_probs, targets, frames, tokens, blank)

    def can_capture_ctc(self, options: KernelOptions) -> bool:
        """Whether `ctc_loss` may be part of a captured or compiled graph."""
        return True

    def gumbel_noise(self, like: Tensor) -> Tensor:
        """The draw that `F.gumbel_softmax` makes."""
        return -torch.empty_like(like, memory_format=torch.contiguous_format).exponential_().log()

    def describe_attention(self, options: KernelOptions) -> str:
        return "torch SDPA"

    def describe_ctc(self, options: KernelOptions) -> str:
        return "torch"
