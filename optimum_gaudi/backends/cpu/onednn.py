"""Linear layers and convolutions without autograd, through oneDNN: with GELU fused in, and weights laid out once.

These are the operators that torch's own compiler emits. In fp32 they are also twice as fast as the default BLAS on
some processors.
"""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import is_plain

_KEPT: ContextVar[dict[Any, Any] | None] = ContextVar("kept", default=None)
_OPERATORS = ("_linear_pointwise", "_reorder_linear_weight", "_convolution_pointwise", "_reorder_convolution_weight")
# Only hints for the layout; any size runs.
_TYPICAL_ROWS = 256
_GELU, _NOTHING = ("gelu", [], "none"), ("none", [], "")  # type: ignore[var-annotated]


@cache
def has(dtype: torch.dtype) -> bool:
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        return False
    if not all(hasattr(torch.ops.mkldnn, name) for name in _OPERATORS):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))


def beats_blas() -> bool:
    """Below AVX-512 its matmul is no faster than MKL's, and a GELU fused into it costs a third more."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_eager(tensor: Tensor) -> bool:
    """Whether nothing traces or intercepts its operators. A compiler or an exporter should see the plain ones."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
        return False
    return (
        type(tensor) is Tensor
        and torch._C._functorch.peek_interpreter_stack() is None
        and bool(torch.backends.mkldnn.enabled)
    )


def dtype_for(hidden: Tensor, layers: Sequence[Any], kind: type[nn.Module]) -> torch.dtype | None:
    """The dtype to compute in, or None unless `layers` are plain ones of `kind`."""
    if not is_eager(hidden) or hidden.numel() == 0 or not all(is_plain(layer, kind) for layer in layers):
        return None
    if torch.is_autocast_enabled("cpu") and hidden.dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
    elif all(each.dtype == hidden.dtype for layer in layers for each in layer.parameters()):
        dtype = hidden.dtype
    else:
        return None
    return dtype if has(dtype) else None


def needs_gradient(hidden: Tensor, layers: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and (
        hidden.requires_grad or any(each.requires_grad for layer in layers for each in layer.parameters())
    )


@contextmanager
def keeping(kept: dict[Any, Any]) -> Iterator[None]:
    if is_keeping():
        yield
        return
    for key in [key for key, (stamp, _) in kept.items() if stamp != _stamp(key[0])]:
        del kept[key]
    token = _KEPT.set(kept)
    try:
        yield
    finally:
        _KEPT.reset(token)


def is_keeping() -> bool:
    return _KEPT.get() is not None


def linear(hidden: Tensor, layers: Sequence[Any], gelu: bool) -> Sequence[Tensor]:
    dtype, after = hidden.dtype, _GELU if gelu else _NOTHING
    if not is_keeping():
        return [torch.ops.mkldnn._linear_pointwise(hidden, *_cast(layer, dtype), *after) for layer in layers]

    def joined() -> tuple[Tensor, Tensor]:
        weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight
        biases = [layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        return torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), _TYPICAL_ROWS), torch.cat(biases).to(dtype)

    output = torch.ops.mkldnn._linear_pointwise(hidden, *_kept(layers, dtype, joined), *after)
    return output.split([layer.out_features for layer in layers], dim=-1)


def conv1d(hidden: Tensor, layer: Any, gelu: bool) -> Tensor:
    """`[B, C, T]` in and out, both channels-last in memory."""
    is_matmul = (layer.groups, layer.padding, layer.dilation) == (1, (0,), (1,))
    if is_matmul and hidden.dtype == torch.float32:
        windows = hidden.mT.unfold(1, layer.kernel_size[0], layer.stride[0]).mT.flatten(2)
        return (_windows_by_onednn if beats_blas() else _windows_by_blas)(windows, layer, gelu).mT
    frames = hidden.transpose(1, 2)
    if any(layer.padding):  # The kernel is half as fast again where it need not pad.
        frames = F.pad(frames, (0, 0, *layer.padding * 2))
    image = frames.contiguous()[:, None].permute(0, 3, 1, 2)
    geometry = ([0, 0], [1, *layer.stride], [1, *layer.dilation], layer.groups)

    def laid_out() -> tuple[Tensor, Tensor | None]:
        weight, bias = _cast(layer, hidden.dtype)  # Resolves a weight norm.
        return torch.ops.mkldnn._reorder_convolution_weight(weight[:, :, None], *geometry, list(image.shape)), bias

    weights = _kept([layer], hidden.dtype, laid_out)
    return torch.ops.mkldnn._convolution_pointwise(image, *weights, *geometry, *(_GELU if gelu else _NOTHING))[:, :, 0]


def _windows_by_blas(windows: Tensor, layer: Any, gelu: bool) -> Tensor:
    """One stride of taps at a time: those do not overlap, so BLAS reads them in place."""
    weight, bias = _kept([layer], windows.dtype, lambda: _as_matrix(layer, windows.dtype))
    span = layer.stride[0] * layer.in_channels
    output = windows.new_empty(*windows.shape[:2], len(weight))
    for row, result in zip(windows, output, strict=True):
        for index, (taps, filters) in enumerate(zip(row.split(span, 1), weight.split(span, 1), strict=True)):
            result.addmm_(taps, filters.T, beta=min(index, 1))
    output = output if bias is None else output.add_(bias)
    return torch.ops.aten.gelu_(output) if gelu else output


def _as_matrix(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    weight, bias = _cast(layer, dtype)
    return weight.mT.flatten(1), bias


def _windows_by_onednn(windows: Tensor, layer: Any, gelu: bool) -> Tensor:
    """In fp32 this is a quarter faster than its convolution, although it copies the windows."""

    def laid_out() -> tuple[Tensor, Tensor | None]:
        weight, bias = _as_matrix(layer, windows.dtype)
        return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias

    weights = _kept([layer], windows.dtype, laid_out)
    return torch.ops.mkldnn._linear_pointwise(windows.contiguous(), *weights, *(_GELU if gelu else _NOTHING))


def matmul(left: Tensor, right: Tensor, gelu: bool = False) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T.contiguous(), None, *(_GELU if gelu else _NOTHING))


def _cast(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    return layer.weight.detach().to(dtype), None if layer.bias is None else layer.bias.detach().to(dtype)


def _kept(layers: Sequence[Any], dtype: torch.dtype, make: Callable[[], Any]) -> Any:
    kept, key = _KEPT.get(), (tuple(layers), dtype)
    if kept is not None and key in kept:
        return kept[key][1]
    with torch.no_grad():
        made = make()
    if kept is not None:
        kept[key] = _stamp(layers), made
    return made


def _stamp(layers: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Changes when the weights do. Writing through `.data`, as peft's merge does, shows only in their values."""
    return [
        (
            each.data_ptr(),
            None if each.is_inference() else each._version,
            each.detach().reshape(-1)[:: max(each.numel() // 61, 1)].tolist(),
        )
        for layer in layers
        for each in layer.parameters()
    ]
