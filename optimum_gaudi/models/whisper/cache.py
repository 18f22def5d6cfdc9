"""Keys and values of earlier tokens, and the causal mask over them."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import EncoderDecoderCache

from ...errors import UsageError

Pair = tuple[Tensor, Tensor]


class Memory(Protocol):
    """What attention needs of a cache, during one call of the decoder."""

    positions: Tensor
    """`[Q]`: where in the cache this call's tokens go."""
    width: int
    """The keys that each of them is compared with, used or not."""
    cross_mask: Tensor | None = None
    """`[1, 1, Q, frames]`: the encoder's frames that each of them may attend to, if not all."""

    def extend(self, layer: int, pair: Pair) -> Pair:
        """Store this call's keys and values, and return all."""

    def cross(self, layer: int, query: Tensor, compute: Callable[[], Pair]) -> Pair:
        """The encoder's keys and values, computed at most once."""


class StockMemory:
    """One of transformers' caches, or none. Nothing is kept between calls, so a cropped cache cannot mislead it."""

    cross_mask: Tensor | None = None

    def __init__(self, cache: Any, queries: int, positions: Tensor | None, device: torch.device) -> None:
        self._both = cache if isinstance(cache, EncoderDecoderCache) else None
        self._own = cache if self._both is None else cache.self_attention_cache
        layers = getattr(self._own, "layers", None)
        capacity = getattr(layers[0], "max_cache_len", None) if layers else None
        self.past = 0 if self._own is None else self._own.get_seq_length()
        self.width = self.past + queries if capacity is None else capacity
        self.positions = torch.arange(queries, device=device) + self.past if positions is None else positions

    def extend(self, layer: int, pair: Pair) -> Pair:
        return pair if self._own is None else self._own.update(*pair, layer, {"cache_position": self.positions})

    def cross(self, layer: int, query: Tensor, compute: Callable[[], Pair]) -> Pair:
        if self._both is None:
            return compute()
        if self._both.is_updated.get(layer):
            stored = self._both.cross_attention_cache.layers[layer]
            return stored.keys, stored.values
        self._both.is_updated[layer] = True
        return self._both.cross_attention_cache.update(*compute(), layer, {"cache_position": None})


class FixedMemory(Memory):
    """One of the static decoder's, which holds the encoder's keys already."""


def causal_mask(memory: Memory, given: Tensor | None) -> Tensor:
    """Boolean `[B or 1, 1, Q, width]`: each token sees up to its own position, except for padding in `given` `[B, N]`.

    A 4-D mask is used as it is.
    """
    queries, width = len(memory.positions), memory.width
    if given is not None and given.ndim != 2:
        if given.ndim != 4 or given.shape[2] != queries or given.shape[3] < width:
            raise UsageError(
                f"The decoder's mask is {tuple(given.shape)}. Pass [batch, tokens], or [batch, 1, {queries}, {width}]."
            )
        return given[..., :width] if given.is_floating_point() else given[..., :width].bool()
    ahead = torch.arange(width, dtype=torch.int32, device=memory.positions.device) - memory.positions.int()[:, None]
    if given is None:
        return (ahead <= 0)[None, None]
    real = F.pad(given.bool()[:, :width], (0, max(width - given.shape[1], 0)), value=True)
    # A token of padding sees itself: kernels are undefined on a fully masked row.
    return ((ahead < 0) & real[:, None, None]) | (ahead == 0)
