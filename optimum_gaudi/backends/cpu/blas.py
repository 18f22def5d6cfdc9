"""Linear layers and convolutions without autograd, for fp32 below AVX-512, where arithmetic is what takes the time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers import has_long_filter
from .frames import is_matmul, padded_frames, windows
from .weights import as_matrix, is_keeping, kept

_NARROWEST_SLAB, _WIDEST_SLAB = 96, 384
# With more rows, packing the weights is too small a share of the work to pay for joining the slabs.
_MOST_ROWS_FOR_SLABS = 1024
# With fewer, the extra matmuls of half the height cost more than they save.
_FEWEST_OUTPUTS_FOR_PAIRS = 300
_FEWEST_TAPS_FOR_FFT = 64


def linear(hidden: Tensor, layer: Any, gelu: bool) -> Tensor:
    """Each thread takes whole slabs of the weights, which on AMD is faster than MKL's own division of the work."""
    rows, width, threads = hidden.reshape(-1, hidden.shape[-1]), len(layer.weight), torch.get_num_threads()
    slabs = -(-width // (_WIDEST_SLAB * threads)) * threads
    if width % slabs or width < slabs * _NARROWEST_SLAB or len(rows) > _MOST_ROWS_FOR_SLABS:
        return _finish(layer(hidden), None, gelu)
    parts = torch.bmm(rows.expand(slabs, -1, -1), layer.weight.unflatten(0, (slabs, -1)).mT).transpose(0, 1)
    bias = 0.0 if layer.bias is None else layer.bias.unflatten(0, (slabs, -1))
    output = torch.add(parts, bias, out=parts.new_empty(parts.shape))
    return _finish(output.view(*hidden.shape[:-1], width), None, gelu)


def can_convolve(layer: Any) -> bool:
    """A filter's spectrum must be kept: it takes longer to compute than one call saves."""
    by_fft = has_long_filter(layer) and layer.kernel_size[0] >= _FEWEST_TAPS_FOR_FFT and is_keeping()
    return is_matmul(layer) or by_fft


def conv1d(hidden: Tensor, layer: Any, gelu: bool) -> Tensor:
    """`[B, C, T]` in and out, both channels-last in memory."""
    if not is_matmul(layer):
        return _finish(_by_fft(hidden, layer), layer.bias, gelu).mT
    rows, matrix = windows(hidden, layer), kept([layer], hidden.dtype, lambda: as_matrix(layer, hidden.dtype)[0].T)
    in_pairs = (layer.kernel_size, layer.stride) == ((3,), (2,)) and rows.shape[1] >= _FEWEST_OUTPUTS_FOR_PAIRS
    output = rows.new_empty(*rows.shape[:2], layer.out_channels)
    for row, result in zip(rows, output, strict=True):
        (_in_pairs if in_pairs else _by_strides)(row, matrix, layer, result)
    return _finish(output, layer.bias, gelu).mT


def _by_strides(rows: Tensor, matrix: Tensor, layer: Any, result: Tensor) -> None:
    """One stride of taps at a time: those do not overlap, so BLAS reads them in place."""
    span = layer.stride[0] * layer.in_channels
    for index, (taps, filters) in enumerate(zip(rows.split(span, 1), matrix.split(span), strict=True)):
        result.addmm_(taps, filters, beta=min(index, 1))


def _in_pairs(rows: Tensor, matrix: Tensor, layer: Any, result: Tensor) -> None:
    """Winograd's F(2, 2) on the outer taps. Two outputs share a frame, and so need five products instead of six."""
    (before, middle, after), (first, second, third) = rows.chunk(3, 1), matrix.chunk(3)
    shared = before[1::2]
    even, odd = result[:-1:2], result[1::2]
    odd.copy_(torch.mm(shared, kept([layer], rows.dtype, lambda: first + third), out=even))
    even.addmm_(before[:-1:2] - shared, first)
    odd.addmm_(after[1::2] - shared, third)
    if len(rows) % 2:
        result[-1] = before[-1] @ first + after[-1] @ third
    result.addmm_(middle, second)


def _by_fft(hidden: Tensor, layer: Any) -> Tensor:
    """Overlap-save, in blocks of twice the filter's length. `[B, T, C]` out."""
    taps, frames = layer.kernel_size[0], padded_frames(hidden, layer)

    def spectrum() -> Tensor:
        filters = layer.weight.unflatten(0, (layer.groups, -1))
        return torch.fft.rfft(filters, 2 * taps).conj().permute(3, 0, 2, 1).contiguous()

    length, hop = frames.shape[1] - taps + 1, taps + 1
    blocks = F.pad(frames, (0, 0, 0, -length % hop)).unfold(1, 2 * taps, hop).flatten(0, 1)
    spectra = torch.fft.rfft(blocks).unflatten(1, (layer.groups, -1)).permute(3, 1, 0, 2).contiguous()
    filtered = (spectra @ kept([layer], hidden.dtype, spectrum)).permute(2, 1, 3, 0).flatten(1, 2)
    return torch.fft.irfft(filtered)[..., :hop].mT.reshape(len(hidden), -1, layer.out_channels)[:, :length].contiguous()


def _finish(output: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    output = output if bias is None else output.add_(bias)
    return torch.ops.aten.gelu_(output) if gelu else output
