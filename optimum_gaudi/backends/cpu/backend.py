"""Choosing the kernel that is fastest on this processor."""

import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import Activation, Backend
from ..layers import has_long_filter
from ..options import KernelOptions
from . import blas, long_conv, onednn, weights
from .attention import RecomputingAttention

# Below this many rows, laying the weights out anew for one call costs more than the kernel gains.
_ROWS_WORTH_A_REORDER = 64
_SCORES_WORTH_A_THREAD = 1 << 16


class CpuBackend(Backend):
    def frames_per_pass(self, dtype: torch.dtype) -> int:
        """More would leave the cache, and be paged in anew each time. In fp32, oneDNN also copies the windows."""
        is_wide = dtype.itemsize > 2 and not torch.is_autocast_enabled("cpu")
        return 64 if is_wide and onednn.beats_blas() else 128

    def has_native_bf16(self) -> bool:
        if platform.machine() in ("aarch64", "arm64"):
            return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        # oneDNN also reports bf16 on plain AVX-512, where it is emulated and several times slower than fp32.
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()

    def keeping(self, kept: dict[Any, Any]) -> AbstractContextManager[None]:
        return weights.keeping(kept)

    def linear(self, hidden: Tensor, layers: Sequence[Any], activation: Activation = None) -> Sequence[Tensor]:
        dtype, gelu = _dtype_without_gradient(hidden, layers), _is_gelu(activation)
        if dtype is not None and onednn.beats_blas():
            if weights.is_keeping() or hidden.numel() >= _ROWS_WORTH_A_REORDER * hidden.shape[-1]:
                return [_rest(activation, output) for output in onednn.linear(hidden.to(dtype), layers, gelu)]
        elif dtype == torch.float32 and _is_amd():
            return [_rest(activation, blas.linear(hidden, layer, gelu)) for layer in layers]
        return super().linear(hidden, layers, activation)

    def convolve(self, hidden: Tensor, layer: Any, activation: Activation = None) -> Tensor:
        dtype = onednn.dtype_for(hidden, [layer], nn.Conv1d)
        if dtype is not None and not onednn.needs_gradient(hidden, [layer]):
            by_blas = dtype == torch.float32 and not onednn.beats_blas() and blas.can_convolve(layer)
            kernel = blas.conv1d if by_blas else onednn.conv1d
            return _rest(activation, kernel(hidden.to(dtype), layer, _is_gelu(activation)))
        if dtype is None or not has_long_filter(layer):
            return super().convolve(hidden, layer, activation)
        return long_conv.conv1d(hidden.to(dtype), layer, activation)

    def bmm(self, left: Tensor, right: Tensor, activation: Activation = None) -> Tensor:
        dtype = None if right.requires_grad else _dtype_without_gradient(left, [])
        if dtype is None or not _is_gelu(activation):
            return super().bmm(left, right, activation)
        if len(left) == 1 and onednn.beats_blas():
            return onednn.matmul(left.to(dtype), right[0].to(dtype), gelu=True)
        return torch.ops.aten.gelu_(torch.bmm(left, right))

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
        plain = not (dropout or causal or (mask is not None and (mask.requires_grad or mask.ndim != 4)))
        if not (plain and onednn.is_eager(query) and _matmuls_beat_sdpa(query, key, value)):
            return super().attention(query, key, value, mask, dropout, scale, causal, options)
        return RecomputingAttention.apply(query, key, value, mask, query.shape[-1] ** -0.5 if scale is None else scale)

    def describe_hardware(self) -> str:
        name = _processor().get("model name") or platform.processor() or platform.machine()
        return f"{name}, {torch.get_num_threads()} threads"

    def peak_memory(self) -> int:
        status = Path("/proc/self/status")
        if status.is_file():  # Unlike getrusage, it does not start from the parent's peak.
            return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@cache
def _processor() -> dict[str, str]:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().partition("\n\n")[0].splitlines() if listing.is_file() else []
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _is_amd() -> bool:
    """MKL has only general kernels for its processors."""
    return _processor().get("vendor_id") == "AuthenticAMD"


def _dtype_without_gradient(hidden: Tensor, layers: Sequence[Any]) -> torch.dtype | None:
    dtype = onednn.dtype_for(hidden, layers, nn.Linear)
    return None if dtype is None or onednn.needs_gradient(hidden, layers) else dtype


def _matmuls_beat_sdpa(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """torch's kernel reaches the bf16 instructions only with AMX, and in fp32 it uses MKL, which is slow on AMD."""
    if not (query.dtype == key.dtype == value.dtype and onednn.has(query.dtype)) or query.shape[1] != key.shape[1]:
        return False
    if query.dtype == torch.bfloat16:
        return query.shape[2] >= _ROWS_WORTH_A_REORDER and not torch.cpu._is_amx_tile_supported()
    # One head at a time, so it must be large enough to occupy every thread.
    large = query.shape[2] * key.shape[2] >= _SCORES_WORTH_A_THREAD * torch.get_num_threads()
    return large and onednn.beats_blas() and _is_amd() and not torch.is_autocast_enabled("cpu")


def _is_gelu(activation: Activation) -> bool:
    """The exact one, as a function or as transformers' module."""
    return activation is F.gelu or (type(activation).__name__ == "GELUActivation" and activation.act is F.gelu)  # type: ignore[union-attr]


def _rest(activation: Callable[[Tensor], Tensor] | None, output: Tensor) -> Tensor:
    return output if activation is None or _is_gelu(activation) else activation(output)
