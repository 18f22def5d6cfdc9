"""Linear layers and convolutions without autograd, for fp32 below AVX-512, where arithmetic is what takes the time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import Kernel
from .frames import padded_frames, windows

FEWEST_TAPS_FOR_FFT = 64
_NARROWEST_SLAB, _WIDEST_SLAB = 96, 384
# With more rows, packing the weights is too small a share of the work to pay for joining the slabs.
_MOST_ROWS_FOR_SLABS = 1024
# With fewer, the extra matmuls of half the height cost more than they save.
_FEWEST_OUTPUTS_FOR_PAIRS = 300


def linear(weight: Tensor, bias: Tensor | None, gelu: bool) -> Kernel:
    """Each thread takes whole slabs of the weights, which on AMD is faster than MKL's own division of the work."""

    def multiply(hidden: Tensor) -> Tensor:
        rows, width, threads = hidden.reshape(-1, hidden.shape[-1]), len(weight), torch.get_num_threads()
        slabs = -(-width // (_WIDEST_SLAB * threads)) * threads
        if width % slabs or width < slabs * _NARROWEST_SLAB or len(rows) > _MOST_ROWS_FOR_SLABS:
            return _finish(F.linear(hidden, weight, bias), None, gelu)
        parts = torch.bmm(rows.expand(slabs, -1, -1), weight.unflatten(0, (slabs, -1)).mT).transpose(0, 1)
        output = torch.add(parts, 0.0 if bias is None else bias.view(slabs, -1), out=parts.new_empty(parts.shape))
        return _finish(output.view(*hidden.shape[:-1], width), None, gelu)

    return multiply


def conv1d(weight: Tensor, bias: Tensor | None, gelu: bool, stride: int) -> Kernel:
    """Unpadded. `[B, C, T]` in and out, both channels-last in memory."""
    (_, channels, taps), matrix = weight.shape, weight.mT.flatten(1).T
    outer_taps = matrix[:channels] + matrix[-channels:] if (taps, stride) == (3, 2) else None

    def convolve(hidden: Tensor) -> Tensor:
        rows = windows(hidden, taps, stride)
        output = rows.new_empty(*rows.shape[:2], len(weight))
        for row, result in zip(rows, output, strict=True):
            if outer_taps is not None and len(row) >= _FEWEST_OUTPUTS_FOR_PAIRS:
                _in_pairs(row, matrix, outer_taps, result)
            else:
                _by_strides(row, matrix, stride * channels, result)
        return _finish(output, bias, gelu).mT

    return convolve


def _by_strides(rows: Tensor, matrix: Tensor, span: int, result: Tensor) -> None:
    """One stride of taps at a time: those do not overlap, so BLAS reads them in place."""
    for index, (taps, filters) in enumerate(zip(rows.split(span, 1), matrix.split(span), strict=True)):
        result.addmm_(taps, filters, beta=min(index, 1))


def _in_pairs(rows: Tensor, matrix: Tensor, outer_taps: Tensor, result: Tensor) -> None:
    """Winograd's F(2, 2) on the outer taps. Two outputs share a frame, and so need five products instead of six."""
    (before, middle, after), (first, second, third) = rows.chunk(3, 1), matrix.chunk(3)
    shared = before[1::2]
    even, odd = result[:-1:2], result[1::2]
    odd.copy_(torch.mm(shared, outer_taps, out=even))
    even.addmm_(before[:-1:2] - shared, first)
    odd.addmm_(after[1::2] - shared, third)
    if len(rows) % 2:
        result[-1] = before[-1] @ first + after[-1] @ third
    result.addmm_(middle, second)


def conv1d_by_fft(weight: Tensor, bias: Tensor | None, gelu: bool, padding: int, groups: int) -> Kernel:
    """Overlap-save, in blocks of twice the filter's length."""
    width, _, taps = weight.shape
    spectrum = torch.fft.rfft(weight.unflatten(0, (groups, -1)), 2 * taps).conj().permute(3, 0, 2, 1).contiguous()

    def convolve(hidden: Tensor) -> Tensor:
        frames = padded_frames(hidden, padding)
        length, hop = frames.shape[1] - taps + 1, taps + 1
        blocks = F.pad(frames, (0, 0, 0, -length % hop)).unfold(1, 2 * taps, hop).flatten(0, 1)
        spectra = torch.fft.rfft(blocks).unflatten(1, (groups, -1)).permute(3, 1, 0, 2).contiguous()
        filtered = torch.fft.irfft((spectra @ spectrum).permute(2, 1, 3, 0).flatten(1, 2))[..., :hop]
        return _finish(filtered.mT.reshape(len(hidden), -1, width)[:, :length].contiguous(), bias, gelu).mT

    return convolve


def _finish(output: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    output = output if bias is None else output.add_(bias)
    return torch.ops.aten.gelu_(output) if gelu else output
