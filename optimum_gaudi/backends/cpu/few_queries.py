"""Attention for a decoder's step, where a few queries meet many keys and only the memory's speed should count."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_QUERIES = 8


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """For contiguous `key.mT` and `value`."""
    product = _weighted_rows if query.shape[2] <= MOST_QUERIES else torch.matmul
    return product(product(query * scale, key.mT).softmax(-1), value)


def _weighted_rows(weights: Tensor, rows: Tensor) -> Tensor:
    """`weights @ rows` as bags of embeddings. That kernel streams its table, where a matmul would repack it first."""
    *batch, queries, length = weights.shape
    indices, offsets = _bags(rows.shape[:-2].numel(), queries, length)
    sums = F.embedding_bag(indices, rows.flatten(0, -2), offsets, mode="sum", per_sample_weights=weights.flatten())
    return sums.view(*batch, queries, -1)


@lru_cache(4)
def _bags(tables: int, queries: int, length: int) -> tuple[Tensor, Tensor]:
    indices = torch.arange(tables * length, dtype=torch.int32, device="cpu").view(tables, 1, length)
    offsets = torch.arange(tables * queries, dtype=torch.int32, device="cpu") * length
    return indices.expand(-1, queries, -1).flatten(), offsets
