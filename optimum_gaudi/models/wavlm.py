"""WavLM: wav2vec2 with a relative position bias, which the first layer makes and every layer gates."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.wavlm import modeling_wavlm as stock

from ..compat import position_buckets
from ..ops.precision import full_precision
from .attention import additive_mask
from .wav2vec2 import encoder, layers
from .wav2vec2.family import family_port


class _Attention(layers.Attention):
    learns_its_mask = True

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool = False,
        position_bias: Tensor | None = None,
    ) -> layers.Result:
        """The gated bias is SDPA's additive mask. Unlike stock it calls the projections, so LoRA reaches them."""
        if position_bias is None:
            # Not stock's `compute_bias`, which in some releases counts on the host.
            positions = torch.arange(hidden_states.shape[1], device=hidden_states.device)
            with full_precision(hidden_states.device):  # Bucket edges must not be rounded.
                buckets = position_buckets(self, positions - positions[:, None])
            position_bias = self.rel_attn_embed(buckets).permute(2, 0, 1)
        gates = self.gru_rel_pos_linear(self._split_heads(hidden_states)).unflatten(-1, (2, 4)).sum(-1).sigmoid()
        update, reset = gates.chunk(2, dim=-1)
        bias = (update * (reset * self.gru_rel_pos_const - 1) + 2) * position_bias
        mask = bias if attention_mask is None else additive_mask(attention_mask, bias)
        output, weights, _ = super().forward(hidden_states, mask, output_attentions)
        # Stock gives every head the mean of all.
        return output, None if weights is None else weights.mean(1, keepdim=True).expand_as(weights), position_bias


class _Encoder(encoder.Encoder):
    undroppable_layers = 1

    def adopt_children(self) -> None:
        layer: Any
        for layer in self.layers:
            layer.attention.config = self.config  # Where it finds its attention implementation.


class _EncoderStableLayerNorm(_Encoder):
    norm_comes_last = True


PORT = family_port(
    stock, "WavLM", __name__, Attention=_Attention, Encoder=_Encoder, EncoderStableLayerNorm=_EncoderStableLayerNorm
)
