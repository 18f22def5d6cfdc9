"""Linear layers and convolutions in int8 through oneDNN, with a scale for each frame and for each output channel."""

import warnings
from collections.abc import Callable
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
    def __init__(self, weight: Tensor, bias: Tensor | None, largest_pair: int, few_rows: bool = False) -> None:
        """`weight` is `[N, K]`. Before rounding, no two neighbours in a row add up to more than `largest_pair`.

        For `few_rows`, see `prefers_fbgemm`.
        """
        weight, steps, sums = weight.detach(), [], []
        codes = torch.empty(weight.shape, dtype=torch.int8)
        for part, coded in zip(weight.split(_TYPICAL_ROWS), codes.split(_TYPICAL_ROWS), strict=True):
            step = (part := part.float()).abs().amax(1).clamp_(min=_TINY) / 127
            if largest_pair < 2 * 127 and part.shape[1] > 1:
                step = step.maximum((part[:, 1:] + part[:, :-1]).abs_().amax(1) / largest_pair)
            steps.append(step)
            coded.copy_(rounded := (part / steps[-1][:, None]).round_())
            sums.append(rounded.sum(1) * -steps[-1])
        self._product = (_with_fbgemm if few_rows else _with_onednn)(codes, torch.cat(steps))
        self._sums, self._bias = torch.cat(sums), None if bias is None else bias.detach().float()

    def times(self, frames: Frames) -> Tensor:
        """In fp32, with the bias. oneDNN takes one step and one zero for a whole input, so ours come afterwards."""
        output = self._product(frames.codes, 128 if frames.zero is None else 0)
        if frames.zero is not None:
            output.addcmul_(frames.zero, self._sums)
        if self._bias is None:
            return output.mul_(frames.step)
        return torch.addcmul(self._bias, output, frames.step, out=output)


def _with_onednn(codes: Tensor, steps: Tensor) -> Callable[[Tensor, int], Tensor]:
    packed = torch.ops.onednn.qlinear_prepack(codes, [_TYPICAL_ROWS, codes.shape[1]])
    rest = packed, steps, torch.zeros(len(codes), dtype=torch.int64), None, 1.0, 0, torch.float32, "none", [], ""  # type: ignore[var-annotated]
    return lambda rows, zero: torch.ops.onednn.qlinear_pointwise.default(rows, 1.0, zero, *rest)


def _with_fbgemm(codes: Tensor, steps: Tensor) -> Callable[[Tensor, int], Tensor]:
    """Its operator takes floats, and rounds them to the same codes again."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates these tensors. Once they are gone, the trial fails.
        weight = torch._make_per_channel_quantized_tensor(
            codes, steps.double(), torch.zeros(len(codes), dtype=torch.int64), 0
        )
    packed, ops = torch.ops.quantized.linear_prepack(weight, None), torch.ops.quantized
    return lambda rows, zero: ops.linear_with_input_q_dq_qweight_dq_output_fp32(
        rows.float().sub_(zero), 1.0, zero, packed
    )


@cache
def _rounders(width: int) -> Tensor:
    """A whole row, as torch vectorises a loop with one scalar operand at most."""
    return torch.full((width,), _ROUNDER, dtype=torch.float32, device="cpu")


@cache
def largest_pair() -> int | None:
    """What two neighbouring weights may add up to. None where there is no exact int8 product.

    Without VNNI their products are added in 16 bits. Large weights are seldom neighbours, so keeping each pair from
    saturating costs a third of a bit, where halving them all would cost one.
    """
    return next((pair for pair in (254, 126) if _is_exact(pair, False)), None)


def prefers_fbgemm() -> bool:
    """For few rows. Without VNNI, oneDNN lays out its weights anew for each product."""
    return largest_pair() == 126 and torch.backends.quantized.engine in ("x86", "fbgemm") and _is_exact(126, True)


def _is_exact(pair: int, few_rows: bool) -> bool:
    full = Frames(torch.full((64, 256), 255, dtype=torch.uint8), torch.ones(64, 1), torch.zeros(64, 1))
    weight = torch.tensor([min(pair, 127), max(pair - 127, 0)], dtype=torch.float32).repeat(64, 128)
    try:
        return bool(Weights(weight, None, pair, few_rows).times(full).eq(128 * 255 * pair).all())
    except (AttributeError, RuntimeError):
        return False
