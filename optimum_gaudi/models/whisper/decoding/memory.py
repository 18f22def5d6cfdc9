"""The keys and values of every slot, in buffers that never move.

transformers' StaticCache has one position for all rows, is built and advanced differently in each release, and
decides in Python whether the encoder's keys are there.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....backends import backend_of
from ..cache import FixedMemory, Pair


class Buffers:
    """A slot's beams share the encoder's keys and one cache, where position `p` of beam `k` is column `p * K + k`."""

    def __init__(self, config: Any, slots: int, beams: int, new: Callable[..., Tensor]) -> None:
        heads, self.beams, sample = config.decoder_attention_heads, beams, new(1)
        self.kernels, size = backend_of(sample).kernels, config.d_model // heads
        self._is_transposed = self.kernels.prefers_transposed_keys(sample.dtype)

        def pairs(length: int, is_transposed: bool) -> list[Pair]:
            keys = (size, length) if is_transposed else (length, size)
            return [(new(slots, heads, *keys), new(slots, heads, length, size)) for _ in range(config.decoder_layers)]

        self.own = pairs(config.max_target_positions * beams, False)
        self._cross = pairs(config.max_source_positions, self._is_transposed)

    def cross(self, layer: int, select: Callable[[Tensor], Tensor]) -> Pair:
        """The encoder's keys and values in the slots that `select` takes."""
        keys, values = map(select, self._cross[layer])
        return keys.mT if self._is_transposed else keys, values

    def hear(self, layer: int, slot: Tensor, pair: Pair) -> None:
        pair = pair[0].mT if self._is_transposed else pair[0], pair[1]
        for stored, own, fresh in zip(self._cross[layer], self.own[layer], pair, strict=True):
            stored.index_copy_(0, slot, fresh.to(stored.dtype))
            own.index_copy_(0, slot, own.new_zeros(1, *own.shape[1:]))  # A mask hides old values, but not an old NaN.

    def remember(self, layer: int, slot: Tensor, pair: Pair) -> None:
        """The first positions of the first beam."""
        for own, fresh in zip(self.own[layer], pair, strict=True):
            spread = F.pad(fresh[:, :, :, None].to(own.dtype), (0, 0, 0, self.beams - 1)).flatten(2, 3)
            own.index_copy_(0, slot, F.pad(spread, (0, 0, 0, own.shape[2] - spread.shape[2])))

    def tensors(self) -> list[Tensor]:
        return [tensor for pair in self.own + self._cross for tensor in pair]


class StepMemory(FixedMemory):
    """For one token in each beam of the leading slots. Beams are the queries, and go to the `columns` `[S, K]`."""

    def __init__(self, buffers: Buffers, columns: Tensor, width: int) -> None:
        self._buffers, self._columns, self.positions, self.width = buffers, columns, columns[0], width

    def extend(self, layer: int, pair: Pair) -> Pair:
        write = self._buffers.kernels.write_columns
        keys, values = (
            write(self._leading(stored), self._columns, fresh.to(stored.dtype))[:, :, : self.width]
            for stored, fresh in zip(self._buffers.own[layer], pair, strict=True)
        )
        return keys, values

    def cross(self, layer: int, query: Tensor, compute: Callable[[], Pair]) -> Pair:
        return self._buffers.cross(layer, self._leading)

    def _leading(self, stored: Tensor) -> Tensor:
        return stored if len(self._columns) == len(stored) else stored[: len(self._columns)]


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
