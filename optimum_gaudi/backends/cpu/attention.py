"""Attention as plain matmuls on a few heads at a time, whose probabilities backward computes again."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import onednn

# Scores for each thread at a time. Fewer would stay in its own cache, but each call costs as much as a small head.
_SCORES = 1 << 20
_MASKED = -1e9
# torch's `exp2` is four times as fast as its softmax, so scores are kept in bits.
_BITS = math.log2(math.e)
# Within these, nothing that matters has underflowed, and weighing the values cannot overflow.
_SAFE_TOTALS = (2.0**-80, 2.0**100)

Part = tuple[int, slice]


class RecomputingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        if mask is not None:
            mask = (mask * _BITS if mask.is_floating_point() else torch.where(mask, 0.0, _MASKED)).to(query.dtype)
            mask = mask.clamp_(min=_MASKED).expand(*query.shape[:2], -1, -1)
        query = torch.mul(query, scale * _BITS, out=query.new_empty(query.shape))
        # Softmax ignores what all keys share. Without it the scores are smaller, and so lose less to bf16.
        key = torch.sub(key, key.mean(2, keepdim=True), out=key.new_empty(key.shape))
        value = value.contiguous()
        ctx.save_for_backward(query, key, value, mask)
        ctx.scale = scale
        output = _like(query, value.shape[-1])
        for part, weights, totals in _weights(query, key, mask):
            torch.div(_product(weights, value[part]), totals, out=output[part])
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask = ctx.saved_tensors
        to_query, to_key, to_value = (_like(tensor, tensor.shape[-1]) for tensor in (query, key, value))
        for part, weights, totals in _weights(query, key, mask):
            probabilities, to_output = weights.div_(totals), incoming[part].contiguous()
            to_probabilities = _product(to_output, value[part].mT)
            to_scores = torch.ops.aten._softmax_backward_data(to_probabilities, probabilities, -1, query.dtype)
            to_query[part] = _product(to_scores, key[part])
            # Transposing the narrow factor and the result is cheaper than transposing the square one.
            to_key[part] = _product(query[part].mT.contiguous(), to_scores).mT
            to_value[part] = _product(to_output.mT.contiguous(), probabilities).mT
        return to_query.mul_(ctx.scale), to_key.div_(_BITS), to_value, None, None


def _like(tensor: Tensor, size: int) -> Tensor:
    """`[B, H, T, size]`, stored so that joining the heads again is a view."""
    rows, heads, length, _ = tensor.shape
    return tensor.new_empty(rows, length, heads, size).transpose(1, 2)


def _weights(query: Tensor, key: Tensor, mask: Tensor | None) -> Iterator[tuple[Part, Tensor, Tensor]]:
    """The numerators of the softmax, and their sum for each query."""
    rows, heads, length, _ = query.shape
    step = 1 if query.dtype == torch.float32 else max(_SCORES // (length * key.shape[2]), 1) * torch.get_num_threads()

    def scores(part: Part) -> Tensor:
        products = _product(query[part], key[part].mT)
        return products if mask is None else products.add_(mask[part])

    for part in ((row, slice(first, first + step)) for row in range(rows) for first in range(0, heads, step)):
        # Centred keys give each query a mean score of 0, so most heads need no pass to subtract the largest.
        weights = scores(part).exp2_()
        totals = weights.sum(-1, keepdim=True)
        least, most = totals.aminmax()
        if not _SAFE_TOTALS[0] < least.item() <= most.item() < _SAFE_TOTALS[1]:
            weights = _shifted(scores(part))
            totals = weights.sum(-1, keepdim=True)
        yield part, weights, totals


def _shifted(scores: Tensor) -> Tensor:
    return scores.sub_(scores.amax(-1, keepdim=True)).exp2_()


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`bmm` reaches oneDNN in bf16 only."""
    return onednn.matmul(left, right[0]) if left.dtype == torch.float32 else torch.bmm(left, right)
