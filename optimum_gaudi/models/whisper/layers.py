"""Attention and the two kinds of layer, in one form for every transformers release."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends import backend_of
from ..attention import attend
from ..port import Ported
from .cache import Memory, Pair


def _linear(hidden: Tensor, layer: Any, activation: Any = None) -> Tensor:
    return backend_of(hidden).linear(hidden, [layer], activation)[0]


class Attention(Ported):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        key_value_states: Tensor | None = None,
        memory: Memory | None = None,
        is_cross: bool = False,
        output_attentions: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if memory is None:
            pair = self.keys_and_values(hidden_states)
        elif is_cross:
            pair = memory.cross(self.layer_idx, lambda: self.keys_and_values(key_value_states))
        else:
            pair = memory.extend(self.layer_idx, self.keys_and_values(hidden_states))
        query = self._split_heads(_linear(hidden_states, self.q_proj))
        context, weights = attend(self, query, *pair, attention_mask, self.scaling, output_attentions)
        return _linear(context, self.out_proj), weights

    def keys_and_values(self, states: Tensor | None) -> Pair:
        assert states is not None
        keys, values = backend_of(states).linear(states, [self.k_proj, self.v_proj])
        return self._split_heads(keys), self._split_heads(values)

    def _split_heads(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)


class _Layer(Ported):
    def _add(self, hidden: Tensor, update: Tensor) -> Tensor:
        return hidden + F.dropout(update, self.dropout, self.training)

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        inner = _linear(self.final_layer_norm(hidden), self.fc1, self.activation_fn)
        return self._add(hidden, _linear(F.dropout(inner, self.activation_dropout, self.training), self.fc2))


class EncoderLayer(_Layer):
    def forward(self, hidden_states: Tensor, output_attentions: bool = False) -> tuple[Any, ...]:
        context, weights = self.self_attn(self.self_attn_layer_norm(hidden_states), output_attentions=output_attentions)
        hidden = self._feed_forward(self._add(hidden_states, context))
        if hidden.dtype == torch.float16:  # The large checkpoints overflow it.
            hidden = hidden.clamp(-64_504, 64_504)
        return hidden, weights


class DecoderLayer(_Layer):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor,
        encoder_hidden_states: Tensor | None,
        memory: Memory,
        hears: bool,
        output_attentions: bool = False,
    ) -> tuple[Any, ...]:
        """With `hears` it attends to the encoder, whose keys `memory` may already hold."""
        normed, cross_weights = self.self_attn_layer_norm(hidden_states), None
        context, weights = self.self_attn(normed, attention_mask, None, memory, False, output_attentions)
        hidden = self._add(hidden_states, context)
        if hears:
            normed = self.encoder_attn_layer_norm(hidden)
            context, cross_weights = self.encoder_attn(
                normed, None, encoder_hidden_states, memory, True, output_attentions
            )
            hidden = self._add(hidden, context)
        return self._feed_forward(hidden), weights, cross_weights
