"""The keys and values of every slot, in buffers that never move.

transformers' StaticCache has one position for all rows, is built and advanced differently in each release, and
decides in Python whether the encoder's keys are there.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....backends import backend_of
from ..cache import FixedMemory, Pair


class Buffers:
    """A slot's beams share the encoder's keys and one cache, where position `p` of beam `k` is column `p * K + k`.

    That cache is stored flat, with a row for each slot, head and column, and is written by `index_copy_` alone. Gaudi's
    compiler turns any other write, and any write through a view, into a copy of the whole cache.
    """

    def __init__(self, config: Any, slots: int, beams: int, new: Callable[..., Tensor]) -> None:
        heads, self.beams, sample = config.decoder_attention_heads, beams, new(1)
        size, frames = config.d_model // heads, config.max_source_positions
        self._is_transposed = backend_of(sample).kernels.prefers_transposed_keys(sample.dtype)
        self._shape = slots, heads, config.max_target_positions * beams, size
        keys, layers = (size, frames) if self._is_transposed else (frames, size), range(config.decoder_layers)
        rows = math.prod(self._shape[:3])
        self._own = [(new(rows, size), new(rows, size)) for _ in layers]
        self._cross = [(new(slots, heads, *keys), new(slots, heads, frames, size)) for _ in layers]

    def rows(self, slots: Tensor, columns: Tensor | None = None) -> Tensor:
        """The cache's rows for every head of `slots` `[S]`, in each one's `columns` `[S, Q]` or in all."""
        _, heads, length, _ = self._shape
        every_head, every_column = (torch.arange(n, dtype=torch.int32, device=slots.device) for n in (heads, length))
        firsts = (slots.int()[:, None] * heads + every_head) * length
        return (firsts[..., None] + (every_column if columns is None else columns.int()[:, None])).flatten().long()

    def write(self, layer: int, rows: Tensor, pair: Pair) -> Pair:
        """Put keys and values `[S, H, Q, D]` into `rows`, and return those of all slots and columns."""
        keys, values = (
            own.index_copy_(0, rows, fresh.to(own.dtype).flatten(0, 2)).view(self._shape)
            for own, fresh in zip(self._own[layer], pair, strict=True)
        )
        return keys, values

    def cross(self, layer: int, select: Callable[[Tensor], Tensor]) -> Pair:
        """The encoder's keys and values in the slots that `select` takes."""
        keys, values = map(select, self._cross[layer])
        return keys.mT if self._is_transposed else keys, values

    def keep_encoded(self, layer: int, slot: Tensor, pair: Pair) -> None:
        pair = pair[0].mT if self._is_transposed else pair[0], pair[1]
        for stored, fresh in zip(self._cross[layer], pair, strict=True):
            stored.index_copy_(0, slot, fresh.to(stored.dtype))
        empty = stored.new_zeros(1, *self._shape[1:])  # A mask hides old values, but not an old NaN.
        self.write(layer, self.rows(slot), (empty, empty))

    def remember(self, layer: int, slot: Tensor, pair: Pair) -> None:
        """The first positions of the first beam."""
        columns = torch.arange(pair[0].shape[2], dtype=torch.int32, device=slot.device) * self.beams
        self.write(layer, self.rows(slot, columns[None]), pair)

    def tensors(self) -> list[Tensor]:
        """Each with the slots on its first axis."""
        own = [tensor.view(self._shape) for pair in self._own for tensor in pair]
        return own + [tensor for pair in self._cross for tensor in pair]


class StepMemory(FixedMemory):
    """For one token in each beam of the leading slots. Beams are the queries, and go to the `columns` `[S, K]`."""

    def __init__(self, buffers: Buffers, columns: Tensor, width: int) -> None:
        self._buffers, self._slots, self.positions, self.width = buffers, len(columns), columns[0], width
        self._rows = buffers.rows(torch.arange(len(columns), dtype=torch.int32, device=columns.device), columns)

    def extend(self, layer: int, pair: Pair) -> Pair:
        keys, values = (
            self._leading(each)[:, :, : self.width] for each in self._buffers.write(layer, self._rows, pair)
        )
        return keys, values

    def cross(self, layer: int, query: Tensor, compute: Callable[[], Pair]) -> Pair:
        return self._buffers.cross(layer, self._leading)

    def _leading(self, stored: Tensor) -> Tensor:
        return stored if self._slots == len(stored) else stored[: self._slots]


class PassMemory(FixedMemory):
    """For one pass over the first tokens of one slot. It stores nothing, and keeps what attention was given."""

    def __init__(self, buffers: Buffers, slot: Tensor, length: int) -> None:
        self._buffers, self._slot = buffers, slot
        self.positions, self.width = torch.arange(length, device=slot.device), length
        self.pairs: dict[int, Pair] = {}
        self.cross_queries: dict[int, Tensor] = {}

    def extend(self, layer: int, pair: Pair) -> Pair:
        self.pairs[layer] = pair
        return pair

    def cross(self, layer: int, query: Tensor, compute: Callable[[], Pair]) -> Pair:
        self.cross_queries[layer] = query
        return self._buffers.cross(layer, lambda stored: stored.index_select(0, self._slot))

    def cross_scores(self, layer: int, head: int) -> Tensor:
        """`[tokens, frames]`, before the softmax. Fused kernels do not return them."""
        query = self.cross_queries[layer][0, head].float()
        keys = self._buffers.cross(layer, lambda stored: stored[:, head].index_select(0, self._slot))[0][0].float()
        return query @ keys.T * query.shape[-1] ** -0.5
