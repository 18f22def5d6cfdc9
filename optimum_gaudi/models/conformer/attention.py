"""Attention with rotary or relative positions. Neither depends on the width of the batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ops.precision import full_precision
from ..attention import MultiHead, additive_mask, attend
from ..port import Ported


def distances(hidden: Tensor) -> Tensor:
    """A query's frame minus a key's: from `T - 1` down to `-T`. The last never occurs, and makes the count even."""
    frames = hidden.shape[1]
    return frames - 1 - torch.arange(2 * frames, dtype=torch.int32, device=hidden.device)


class Sinusoids(Ported):
    def forward(self, hidden_states: Tensor) -> Tensor:
        """`[2T, C]`, for the `distances`. Made anew each time: a cached table would be replaced under a graph."""
        device, size = hidden_states.device, hidden_states.shape[2]
        with full_precision(device):
            rates = torch.pow(10_000.0, torch.arange(0, size, 2, dtype=torch.float32, device=device) / -size)
            angles = distances(hidden_states).float()[:, None] * rates
            return torch.stack([angles.sin(), angles.cos()], -1).flatten(1).to(hidden_states.dtype)


class Rotations(Ported):
    def forward(self, hidden_states: Tensor) -> Tensor:
        """Cosines and sines, `[2, T, 1, D / 2]`."""
        with full_precision(hidden_states.device):
            frames = torch.arange(hidden_states.shape[1], dtype=torch.float32, device=hidden_states.device)
            angles = frames[:, None, None] * self.inv_freq.float()
            return torch.stack([angles.cos(), angles.sin()]).to(hidden_states.dtype)

    def _apply(self, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """The rates keep their precision. In bf16 an angle would be off by a radian after ten seconds."""
        rates: Tensor = self.inv_freq
        super()._apply(change, *args, **kwargs)  # type: ignore[misc]
        if not rates.is_meta and self.inv_freq.itemsize < rates.itemsize:
            self.inv_freq: Tensor = rates.to(self.inv_freq.device)
        return self


class Attention(MultiHead):
    projections = ("linear_q", "linear_k", "linear_v", "linear_out", "linear_pos")

    def adopt_children(self) -> None:
        self.head_dim: int = getattr(self, "head_size", None) or self.head_dim
        self.heavy_layers = tuple((name, None) for name in self.projections if hasattr(self, name))
        self.distance_layers = self.projections[-1:] if self.position_embeddings_type == "relative" else ()
        self.learns_its_mask = self.position_embeddings_type in ("relative", "relative_key")

    def dropout_rate(self) -> float:
        return self.dropout.p

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool = False,
        positions: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Over `[B, T, C]`, with a boolean key mask `[B, 1, 1, T]`. Relative positions become an additive one."""
        kind, scale, mask = self.position_embeddings_type, self.head_dim**-0.5, attention_mask
        placed = self._rotated(hidden_states, *positions.unbind()) if kind == "rotary" else hidden_states
        query, key = self._split_heads(self.linear_q(placed)), self._split_heads(self.linear_k(placed))
        value = self._split_heads(self.linear_v(hidden_states))
        if kind == "relative":
            table = self._split_heads(self.linear_pos(positions[None]))
            mask = _bias((query + self.pos_bias_v[:, None]).to(key.dtype) * scale, table, mask)
            query = (query + self.pos_bias_u[:, None]).to(key.dtype)
        elif kind == "relative_key":
            left, right = self.left_max_position_embeddings, self.right_max_position_embeddings
            table = self.distance_embedding((left - distances(hidden_states).clamp(-right, left)).long())
            mask = _bias(query * scale, table, mask)
        context, weights = attend(self, query, key, value, mask, scale, output_attentions)
        return self.linear_out(context), weights

    def _rotated(self, hidden: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        """These models turn the projections' input, not their output."""
        first, second = hidden.unflatten(-1, (-1, self.head_dim)).chunk(2, -1)
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1).flatten(2)


def _bias(query: Tensor, table: Tensor, attended: Tensor | None) -> Tensor:
    """`[B, H, T, T]`: each query times the row of `table` `[..., 2T, D]` for its distance from each key."""
    frames, scores = query.shape[2], query.contiguous() @ table.contiguous().transpose(-1, -2)
    # Read in rows that are one shorter, each query's scores begin one distance earlier than the last one's.
    bias = scores.flatten(2)[:, :, frames - 1 : -1].unflatten(2, (frames, -1))[..., :frames]
    return bias if attended is None else additive_mask(attended, bias)
