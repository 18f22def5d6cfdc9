"""Choosing the kernel that is fastest on this processor."""

import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import UsageError
from ..base import Backend
from ..kernels import Kernel, Kernels
from ..layers import is_long_conv
from ..monitor import Monitor
from ..options import KernelOptions
from . import blas, few_queries, int8, long_conv, onednn
from .attention import RecomputingAttention
from .frames import windows

_QUERIES_WORTH_A_REORDER = 64
_SCORES_WORTH_A_THREAD = 1 << 16


class CpuKernels(Kernels):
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
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        if plain and onednn.is_eager(query):
            if _is_a_decoders(query, key, value) and mask is None and key.stride(3) > 1 == key.stride(2):
                return few_queries.attention(query, key, value, scale)
            if _is_a_decoders(query, key, value) and query.shape[2] == 1 and _widening_pays(query, mask):
                wide = query.float(), key.float(), value.float()
                return super().attention(*wide, mask, dropout, scale, causal, options).to(query.dtype)
            if _matmuls_beat_sdpa(query, key, value):
                return RecomputingAttention.apply(query, key, value, mask, scale)
        return super().attention(query, key, value, mask, dropout, scale, causal, options)

    def prefers_transposed_keys(self, dtype: torch.dtype) -> bool:
        return onednn.has(dtype)

    def conv1d(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        learns = any(each is not None and each.requires_grad for each in (hidden, weight, bias))
        if (learns and torch.is_grad_enabled()) or (dtype := _dtype_for(hidden, weight)) is None:
            return super().conv1d(hidden, weight, bias, stride)
        return _convolution(*_cast(weight, bias, dtype), False, stride, 0, 1)(hidden.to(dtype))

    def long_conv1d(self, hidden: Tensor, layer: Any) -> Tensor:
        if onednn.is_eager(hidden) and is_long_conv(layer) and (dtype := _dtype_for(hidden, *layer.parameters())):
            return long_conv.conv1d(hidden.to(dtype), layer)
        return layer(hidden)

    def gelu_of_product(self, left: Tensor, right: Tensor) -> Tensor | None:
        learns = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
        if learns or not onednn.beats_blas() or (dtype := _dtype_for(left, right)) is None:
            return None
        rows = [onednn.matmul(*pair, gelu=True) for pair in zip(left.to(dtype), right.to(dtype), strict=True)]
        return rows[0][None] if len(rows) == 1 else torch.stack(rows)

    def frames_per_pass(self, dtype: torch.dtype) -> int:
        """More would leave the cache, and be paged in anew each time. In fp32, oneDNN also copies the windows."""
        is_wide = dtype.itemsize > 2 and not torch.is_autocast_enabled("cpu")
        return 64 if is_wide and onednn.beats_blas() else 128

    def for_inference(self, layer: Any, gelu: bool, dtype: torch.dtype) -> Kernel | None:
        if not (onednn.has(dtype) and torch.backends.mkldnn.enabled):
            return None
        weights = _cast(layer.weight, layer.bias, dtype)
        if isinstance(layer, torch.nn.Conv1d):
            return _convolution(*weights, gelu, layer.stride[0], int(layer.padding[0]), layer.groups)
        if dtype == torch.float32 and not _is_amd():  # On Intel, nothing beats MKL.
            return None
        if onednn.beats_blas():
            return onednn.linear(*weights, gelu)
        return blas.linear(*weights, gelu) if dtype == torch.float32 else None


class CpuMonitor(Monitor):
    def describe_hardware(self) -> str:
        name = _processor().get("model name") or platform.processor() or platform.machine()
        return f"{name}, {torch.get_num_threads()} threads"

    def peak_memory(self) -> int:
        status = Path("/proc/self/status")
        if status.is_file():  # Unlike getrusage, it does not start from the parent's peak.
            return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class CpuBackend(Backend):
    kernels, monitor = CpuKernels(), CpuMonitor()
    is_synchronous = True

    def check_int8(self) -> None:
        if int8.largest_pair() is None:
            raise UsageError(
                "This build of torch has no exact int8 product for this processor. Choose another --dtype."
            )

    def has_native_bf16(self) -> bool:
        if platform.machine() in ("aarch64", "arm64"):
            return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        # oneDNN also reports bf16 on plain AVX-512, where it is emulated and several times slower than fp32.
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@cache
def _processor() -> dict[str, str]:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().partition("\n\n")[0].splitlines() if listing.is_file() else []
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _is_amd() -> bool:
    """MKL has only general kernels for its processors."""
    return _processor().get("vendor_id") == "AuthenticAMD"


def _dtype_for(hidden: Tensor, *weights: Tensor) -> torch.dtype | None:
    """The dtype to compute in, or None where only torch's own call will do."""
    if not onednn.is_eager(hidden) or hidden.numel() == 0 or hidden.dtype == torch.float64:
        return None
    if torch.is_autocast_enabled("cpu"):
        return dtype if onednn.has(dtype := torch.get_autocast_dtype("cpu")) else None
    return hidden.dtype if onednn.has(hidden.dtype) and all(each.dtype == hidden.dtype for each in weights) else None


def _cast(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    return weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)


def _convolution(weight: Tensor, bias: Tensor | None, gelu: bool, stride: int, padding: int, groups: int) -> Kernel:
    taps, is_matmul = weight.shape[2], (padding, groups) == (0, 1)
    uses_blas = weight.dtype == torch.float32 and not onednn.beats_blas()
    if is_matmul and taps == stride == 1:  # oneDNN's convolution would lay out these weights anew for most lengths.
        multiply = (blas if uses_blas else onednn).linear(weight[:, :, 0], bias, gelu)
        return lambda hidden: multiply(hidden.mT).mT
    if uses_blas:
        if is_matmul:
            return blas.conv1d(weight, bias, gelu, stride)
        if taps >= blas.FEWEST_TAPS_FOR_FFT and stride == 1:
            return blas.conv1d_by_fft(weight, bias, gelu, padding, groups)
    if weight.dtype == torch.float32 and is_matmul:  # Faster than its convolution, although it copies the windows.
        linear = onednn.linear(weight.mT.flatten(1), bias, gelu)
        return lambda hidden: linear(windows(hidden, taps, stride).contiguous()).mT
    return onednn.conv1d(weight, bias, gelu, stride, padding, groups)


def _is_a_decoders(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return not torch.is_grad_enabled() and query.dtype == key.dtype == value.dtype and query.shape[:2] == key.shape[:2]


def _widening_pays(query: Tensor, mask: Tensor | None) -> bool:
    """For one query over a short cache, torch's kernel is three times as fast in fp32, with the copies."""
    is_cache = mask is not None and mask.dtype == torch.bool
    return is_cache and query.dtype == torch.bfloat16 and not torch.is_autocast_enabled("cpu")


def _matmuls_beat_sdpa(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """torch's kernel reaches the bf16 instructions only with AMX, and in fp32 it uses MKL, which is slow on AMD."""
    if not (query.dtype == key.dtype == value.dtype and onednn.has(query.dtype)) or query.shape[1] != key.shape[1]:
        return False
    if query.dtype == torch.bfloat16:
        return query.shape[2] >= _QUERIES_WORTH_A_REORDER and not torch.cpu._is_amx_tile_supported()
    # One head at a time, so it must be large enough to occupy every thread.
    large = query.shape[2] * key.shape[2] >= _SCORES_WORTH_A_THREAD * torch.get_num_threads()
    return large and onednn.beats_blas() and _is_amd() and not torch.is_autocast_enabled("cpu")
