"""Linear layers and convolutions in int8 through oneDNN, with a scale for each frame and for each output channel."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

# Added to a small fp32 number, it rounds that to an integer, and leaves that plus 128 in the low byte.
_ROUNDER = 1.5 * 2**23 + 128
_TINY = 1e-30
# Only a hint for the layout; any size runs.
_TYPICAL_ROWS = 256


class Frames(NamedTuple):
    """Each row stands for `(codes - zero) * step`."""

    codes: Tensor
    step: Tensor
    zero: Tensor | None = None
    """None for 128 in every row."""


def symmetric(rows: Tensor, scratch: Tensor) -> Frames:
    """Of fp32 `rows`. `scratch` has their shape and is overwritten; it may be they."""
    step = torch.maximum(rows.amax(-1, True), rows.amin(-1, True).neg_()).clamp_(min=_TINY).div_(127)
    return Frames(_codes(rows, step, scratch), step)


def asymmetric(rows: Tensor, least: Tensor | float, most: Tensor, scratch: Tensor) -> Frames:
    """Up to twice as fine, for one more pass over the product. `least` is at most 0, and zero stays exact."""
    step = most.clamp(min=_TINY).sub_(least).div_(254)  # Not 255, as both ends may round outwards.
    zero = torch.div(-least, step).ceil_()
    return Frames(_codes(rows, step, scratch).add_((zero + 128).int().to(torch.uint8)), step, zero)


def _codes(rows: Tensor, step: Tensor, scratch: Tensor) -> Tensor:
    """`round(rows / step) + 128`, modulo 256. torch's own cast from floats is ten times as slow."""
    rounded = torch.addcmul(_rounders(rows.shape[-1]), rows, step.reciprocal(), out=scratch)
    return rounded.view(torch.int32).to(torch.uint8)


class Weights:
    def __init__(self, weight: Tensor, bias: Tensor | None, largest_code: int) -> None:
        """`weight` is `[N, K]`."""
        weight, steps, sums = weight.detach(), [], []
        codes = torch.empty(weight.shape, dtype=torch.int8)
        for part, coded in zip(weight.split(_TYPICAL_ROWS), codes.split(_TYPICAL_ROWS), strict=True):
            steps.append(part.abs().amax(1).float().clamp_(min=_TINY) / largest_code)
            coded.copy_(rounded := (part / steps[-1][:, None]).round_())
            sums.append(rounded.sum(1) * -steps[-1])
        packed = torch.ops.onednn.qlinear_prepack(codes, [_TYPICAL_ROWS, weight.shape[1]])
        self._weights = packed, torch.cat(steps), torch.zeros(len(weight), dtype=torch.int64)
        self._sums, self._bias = torch.cat(sums), None if bias is None else bias.detach().float()

    def times(self, frames: Frames) -> Tensor:
        """In fp32, with the bias. oneDNN takes one step and one zero for a whole input, so ours come afterwards."""
        zero = 128 if frames.zero is None else 0
        output = torch.ops.onednn.qlinear_pointwise.default(
            frames.codes, 1.0, zero, *self._weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        if frames.zero is not None:
            output.addcmul_(frames.zero, self._sums)
        if self._bias is None:
            return output.mul_(frames.step)
        return torch.addcmul(self._bias, output, frames.step, out=output)


@cache
def _rounders(width: int) -> Tensor:
    """A whole row, as torch vectorises a loop with one scalar operand at most."""
    return torch.full((width,), _ROUNDER, dtype=torch.float32, device="cpu")


@cache
def largest_weight_code() -> int | None:
    """127, or 63 without VNNI, where pairs of products are added in 16 bits and would saturate. None without int8."""
    full = Frames(torch.full((64, 256), 255, dtype=torch.uint8), torch.ones(64, 1), torch.zeros(64, 1))
    for code in (127, 63):
        try:
            product = Weights(torch.full((64, 256), float(code)), None, code).times(full)
        except (AttributeError, RuntimeError):
            return None
        if product.eq(256 * 255 * code).all():
            return code
    return None
