"""The two transformer encoders, and the convolutional adapter that may follow them."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

from ...compat import LAST_HIDDEN_STATE_IS_NORMED
from ...ops.lengths import conv_output_lengths, lengths_to_mask, mask_to_lengths, zero_padding
from ..port import Ported


class _Encoder(Ported, torch.nn.Module):
    norm_comes_last: bool
    config: Any
    layers: torch.nn.ModuleList
    pos_conv_embed: torch.nn.Module
    layer_norm: torch.nn.Module
    dropout: torch.nn.Module

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool = False,
        output_hidden_states: bool = False,
        return_dict: bool = True,
    ) -> BaseModelOutput | tuple[Any, ...]:
        """Encode `[B, T, C]` under a frame mask `[B, T]`, without stock's boolean writes and host-side LayerDrop."""
        lengths = key_mask = None
        if attention_mask is not None:
            lengths = mask_to_lengths(attention_mask)
            # A row with no frames attends to its first: kernels are undefined on a fully masked row.
            key_mask = lengths_to_mask(lengths.clamp(min=1), hidden_states.shape[1])[:, None, None]

        hidden = zero_padding(hidden_states, lengths)
        hidden = hidden + self.pos_conv_embed(hidden)
        hidden = self.dropout(hidden if self.norm_comes_last else self.layer_norm(hidden))

        kept = None
        if self.training and self.config.layerdrop > 0:
            kept = torch.rand(len(self.layers), dtype=torch.float32, device=hidden.device) >= self.config.layerdrop

        states, attentions = [hidden], []
        for index, layer in enumerate(self.layers):
            output, weights = layer(hidden, key_mask, output_attentions)
            # A dropped layer still runs: a branch would be frozen into the graph.
            hidden = output if kept is None else torch.where(kept[index], output, hidden)
            attentions.append(weights)
            if output_hidden_states:
                states.append(hidden)

        if self.norm_comes_last:
            hidden = self.layer_norm(hidden)
            if LAST_HIDDEN_STATE_IS_NORMED:
                states[-1] = hidden
        result = BaseModelOutput(
            last_hidden_state=hidden,
            hidden_states=tuple(states) if output_hidden_states else None,
            attentions=tuple(attentions) if output_attentions else None,
        )
        return result if return_dict else result.to_tuple()


class Wav2Vec2Encoder(_Encoder, stock.Wav2Vec2Encoder):
    norm_comes_last = False


class Wav2Vec2EncoderStableLayerNorm(_Encoder, stock.Wav2Vec2EncoderStableLayerNorm):
    norm_comes_last = True


class Wav2Vec2AdapterLayer(Ported, stock.Wav2Vec2AdapterLayer):
    def forward(self, hidden_states: Tensor) -> Tensor:
        """A gated convolution of `[B, C, T]`, spelled out because Gaudi lists `glu` for fp32 only."""
        values, gates = self.conv(hidden_states).chunk(2, dim=1)
        return values * gates.sigmoid()


class Wav2Vec2Adapter(Ported, stock.Wav2Vec2Adapter):
    def forward(self, hidden_states: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Downsample `[B, T, C]`. No layer is ever dropped here: in stock that changes the number of frames."""
        hidden = hidden_states if self.proj is None else self.proj_layer_norm(self.proj(hidden_states))
        for layer in self.layers:
            hidden = layer(zero_padding(hidden, lengths).transpose(1, 2)).transpose(1, 2)
            if lengths is not None:
                conv = layer.conv
                lengths = conv_output_lengths(lengths + 2 * conv.padding[0], conv.kernel_size, conv.stride)
        return hidden
