"""Transformer layers that return their attention weights in one way on every transformers release."""

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

from ..attention import FUSED_SDPA, fused_sdpa_forward
from ..port import Ported


class Wav2Vec2Attention(Ported, stock.Wav2Vec2Attention):
    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, output_attentions: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Self-attention over `[B, T, C]` with a boolean key mask `[B, 1, 1, T]`.

        Fused kernels keep no weights, so `output_attentions` takes the explicit form whatever is configured.
        """
        query, key, value = (
            projection(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        implementation = "eager" if output_attentions else self.config._attn_implementation
        if implementation == "eager":
            attend = stock.eager_attention_forward
            if attention_mask is not None:
                attention_mask = torch.where(attention_mask, query.new_zeros(()), torch.finfo(query.dtype).min)
        else:
            # Not through the registry: optimum-habana may hold the same name there.
            attend = fused_sdpa_forward if implementation == FUSED_SDPA else ALL_ATTENTION_FUNCTIONS[implementation]
        dropout = self.dropout if self.training else 0.0
        context, weights = attend(self, query, key, value, attention_mask, dropout=dropout, scaling=self.scaling)
        return self.out_proj(context.flatten(2)), weights if output_attentions else None


class Wav2Vec2EncoderLayer(Ported, stock.Wav2Vec2EncoderLayer):
    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, output_attentions: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        context, weights = self.attention(hidden_states, attention_mask, output_attentions)
        hidden = self.layer_norm(hidden_states + self.dropout(context))
        return self.final_layer_norm(hidden + self.feed_forward(hidden)), weights


class Wav2Vec2EncoderLayerStableLayerNorm(Ported, stock.Wav2Vec2EncoderLayerStableLayerNorm):
    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, output_attentions: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        context, weights = self.attention(self.layer_norm(hidden_states), attention_mask, output_attentions)
        hidden = hidden_states + self.dropout(context)
        hidden = hidden + self.feed_forward(self.final_layer_norm(hidden))
        return hidden if self.adapter_layer is None else hidden + self.adapter_layer(hidden), weights
