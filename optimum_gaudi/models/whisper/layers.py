"""Attention and the two kinds of layer, in one form for every transformers release."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention import MultiHead, attend
from ..port import Ported
from .cache import Memory, Pair


class Attention(MultiHead):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        key_value_states: Tensor | None = None,
        memory: Memory | None = None,
        is_cross: bool = False,
        output_attentions: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        query = self._split_heads(self.q_proj(hidden_states))
        if memory is None:
            pair = self.keys_and_values(hidden_states)
        elif is_cross:
            pair = memory.cross(self.layer_idx, query, lambda: self.keys_and_values(key_value_states))
        else:
            pair = memory.extend(self.layer_idx, self.keys_and_values(hidden_states))
        context, weights = attend(self, query, *pair, attention_mask, self.scaling, output_attentions)
        return self.out_proj(context), weights

    def keys_and_values(self, states: Tensor | None) -> Pair:
        return self._split_heads(self.k_proj(states)), self._split_heads(self.v_proj(states))


class _Layer(Ported):
    heavy_layers = (("fc1", "activation_fn"), ("fc2", None))

    def _add(self, hidden: Tensor, update: Tensor) -> Tensor:
        return hidden + F.dropout(update, self.dropout, self.training)

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        inner = self.activation_fn(self.fc1(self.final_layer_norm(hidden)))
        return self._add(hidden, self.fc2(F.dropout(inner, self.activation_dropout, self.training)))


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
        cross_attends: bool,
        output_attentions: bool = False,
    ) -> tuple[Any, ...]:
        """`memory` may already hold the encoder's keys, and then its states are not needed."""
        normed, cross_weights = self.self_attn_layer_norm(hidden_states), None
        context, weights = self.self_attn(normed, attention_mask, None, memory, False, output_attentions)
        hidden = self._add(hidden_states, context)
        if cross_attends:
            normed = self.encoder_attn_layer_norm(hidden)
            context, cross_weights = self.encoder_attn(
                normed, memory.cross_mask, encoder_hidden_states, memory, True, output_attentions
            )
            hidden = self._add(hidden, context)
        return self._feed_forward(hidden), weights, cross_weights
