"""Attention as plain matmuls on a few heads at a time, whose probabilities backward computes again."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# Scores for each thread at a time: half a megabyte in bf16, which stays in its cache.
_SCORES = 1 << 18
_MASKED = -1e9


class RecomputingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        if mask is not None:
            mask = (mask if mask.is_floating_point() else torch.where(mask, 0.0, _MASKED)).to(query.dtype)
        # Softmax ignores what all keys share. Without it the scores are smaller, and so lose less to bf16.
        query, key = query * scale, key - key.mean(2, keepdim=True)
        ctx.save_for_backward(query, key, value, mask)
        ctx.scale = scale
        output = _like(query, value.shape[-1])
        for part, probabilities in _probabilities(query, key, mask):
            output[part] = torch.bmm(probabilities, value[part])
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask = ctx.saved_tensors
        to_query, to_key, to_value = (_like(tensor, tensor.shape[-1]) for tensor in (query, key, value))
        for part, probabilities in _probabilities(query, key, mask):
            to_output = incoming[part].contiguous()
            to_probabilities = torch.bmm(to_output, value[part].transpose(1, 2))
            to_scores = torch.ops.aten._softmax_backward_data(to_probabilities, probabilities, -1, query.dtype)
            to_query[part] = torch.bmm(to_scores, key[part])
            # Transposing the narrow factor and the result is cheaper than transposing the square one.
            to_key[part] = torch.bmm(query[part].transpose(1, 2).contiguous(), to_scores).transpose(1, 2)
            to_value[part] = torch.bmm(to_output.transpose(1, 2).contiguous(), probabilities).transpose(1, 2)
        return to_query.mul_(ctx.scale), to_key, to_value, None, None


def _like(tensor: Tensor, size: int) -> Tensor:
    """`[B, H, T, size]`, stored so that joining the heads again is a view."""
    rows, heads, length, _ = tensor.shape
    return tensor.new_empty(rows, length, heads, size).transpose(1, 2)


def _probabilities(query: Tensor, key: Tensor, mask: Tensor | None) -> Iterator[tuple[tuple[int, slice], Tensor]]:
    rows, heads, length, _ = query.shape
    step = max(_SCORES // (length * key.shape[2]), 1) * torch.get_num_threads()
    for part in ((row, slice(first, first + step)) for row in range(rows) for first in range(0, heads, step)):
        scores = torch.bmm(query[part], key[part].transpose(1, 2))
        if mask is not None:
            scores += mask.expand(rows, heads, -1, -1)[part]
        yield part, scores.softmax(-1)
