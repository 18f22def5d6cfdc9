"""Linear layers and convolutions without autograd, through oneDNN: with GELU fused in, and weights laid out once.

These are the operators that torch's own compiler emits. In fp32 they are also twice as fast as the default BLAS on
AMD with AVX-512.
"""

import platform
from functools import cache

import torch
from torch import Tensor

from ..kernels import Kernel
from .frames import as_image, padded_frames

_OPERATORS = ("_linear_pointwise", "_reorder_linear_weight", "_convolution_pointwise", "_reorder_convolution_weight")
# Only hints for the layout; any size runs.
_TYPICAL_ROWS = 256
# With channels that do not fill its blocks, oneDNN has another layout for a short input. Getting there from the usual
# one takes a hundred times as long as the convolution, and from the plain weights it does not.
_BLOCK, _FEWEST_FRAMES = 64, 128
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


def linear(weight: Tensor, bias: Tensor | None, gelu: bool) -> Kernel:
    packed, after = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), _GELU if gelu else _NOTHING
    return lambda hidden: torch.ops.mkldnn._linear_pointwise(hidden, packed, bias, *after)


def conv1d(weight: Tensor, bias: Tensor | None, gelu: bool, stride: int, padding: int, groups: int) -> Kernel:
    """`[B, C, T]` in and out, both channels-last in memory."""
    geometry, after = ([0, 0], [1, stride], [1, 1], groups), _GELU if gelu else _NOTHING
    packed = None

    def convolve(hidden: Tensor) -> Tensor:
        nonlocal packed
        image = as_image(padded_frames(hidden, padding))  # The kernel is half as fast again where it need not pad.
        stays_plain = weight.shape[1] % _BLOCK and image.shape[3] < _FEWEST_FRAMES
        if packed is None and not stays_plain:  # The best layout depends on the input.
            packed = torch.ops.mkldnn._reorder_convolution_weight(weight[:, :, None], *geometry, image.shape)
        filters = weight[:, :, None] if stays_plain else packed
        return torch.ops.mkldnn._convolution_pointwise(image, filters, bias, *geometry, *after)[:, :, 0]

    return convolve


def matmul(left: Tensor, right: Tensor, gelu: bool = False) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T.contiguous(), None, *(_GELU if gelu else _NOTHING))
