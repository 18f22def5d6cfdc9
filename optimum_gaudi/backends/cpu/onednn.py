"""Linear layers and convolutions without autograd, through oneDNN: with GELU fused in, and weights laid out once.

These are the operators that torch's own compiler emits. In fp32 they are also twice as fast as the default BLAS on
some processors.
"""

import platform
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import is_plain
from .frames import as_image, is_matmul, padded_frames, windows
from .weights import as_matrix, cast, is_keeping, kept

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


def linear(hidden: Tensor, layers: Sequence[Any], gelu: bool) -> Sequence[Tensor]:
    dtype, after = hidden.dtype, _GELU if gelu else _NOTHING
    if not is_keeping():
        return [torch.ops.mkldnn._linear_pointwise(hidden, *cast(layer, dtype), *after) for layer in layers]

    def joined() -> tuple[Tensor, Tensor]:
        weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight
        biases = [layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        return torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), _TYPICAL_ROWS), torch.cat(biases).to(dtype)

    output = torch.ops.mkldnn._linear_pointwise(hidden, *kept(layers, dtype, joined), *after)
    return output.split([layer.out_features for layer in layers], dim=-1)


def conv1d(hidden: Tensor, layer: Any, gelu: bool) -> Tensor:
    """`[B, C, T]` in and out, both channels-last in memory."""
    if is_matmul(layer) and hidden.dtype == torch.float32:
        return _conv1d_as_matmul(hidden, layer, gelu)
    image = as_image(padded_frames(hidden, layer))  # The kernel is half as fast again where it need not pad.
    geometry = ([0, 0], [1, *layer.stride], [1, *layer.dilation], layer.groups)

    def laid_out() -> tuple[Tensor, Tensor | None]:
        weight, bias = cast(layer, hidden.dtype)
        return torch.ops.mkldnn._reorder_convolution_weight(weight[:, :, None], *geometry, list(image.shape)), bias

    weights = kept([layer], hidden.dtype, laid_out)
    return torch.ops.mkldnn._convolution_pointwise(image, *weights, *geometry, *(_GELU if gelu else _NOTHING))[:, :, 0]


def _conv1d_as_matmul(hidden: Tensor, layer: Any, gelu: bool) -> Tensor:
    """In fp32 this is a quarter faster than its convolution, although it copies the windows."""

    def laid_out() -> tuple[Tensor, Tensor | None]:
        weight, bias = as_matrix(layer, hidden.dtype)
        return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias

    weights, rows = kept([layer], hidden.dtype, laid_out), windows(hidden, layer).contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, *weights, *(_GELU if gelu else _NOTHING)).mT


def matmul(left: Tensor, right: Tensor, gelu: bool = False) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T.contiguous(), None, *(_GELU if gelu else _NOTHING))
