"""The two transformer encoders, and the convolutional adapter that may follow them."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from ...backends import backend_of
from ...compat import LAST_HIDDEN_STATE_IS_NORMED
from ...ops.lengths import conv_output_lengths, key_mask, mask_to_lengths, zero_padding
from ..port import Ported


class PositionalConvEmbedding(Ported):
    heavy_layers = (("conv", "activation"),)

    def forward(self, hidden_states: Tensor, lengths: Tensor | None = None) -> Tensor:
        """One convolution, so the zeros that its input has past each clip's end suffice."""
        convolved = backend_of(hidden_states).kernels.long_conv1d(hidden_states.transpose(1, 2), self.conv)
        # Cut last, or the gradient comes back in the other layout.
        return self.activation(convolved).transpose(1, 2)[:, : hidden_states.shape[1]]


class Encoder(Ported):
    norm_comes_last = False
    undroppable_layers = 0
    has_idle_parameters = False

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool = False,
        output_hidden_states: bool = False,
        return_dict: bool = True,
    ) -> BaseModelOutput | tuple[Any, ...]:
        """Encode `[B, T, C]` under a frame mask `[B, T]`, without stock's boolean writes and host-side LayerDrop."""
        lengths = None if attention_mask is None else mask_to_lengths(attention_mask)
        attended = key_mask(lengths, hidden_states.shape[1])
        hidden, carried = self._begin(zero_padding(hidden_states, lengths), lengths)

        kept = None
        if self.training and self.config.layerdrop > 0:
            kept = torch.rand(len(self.layers), dtype=torch.float32, device=hidden.device) >= self.config.layerdrop

        states, attentions = [hidden], []
        for index, layer in enumerate(self.layers):
            output, weights, carried = layer(hidden, attended, output_attentions, carried)
            # A dropped layer still runs: a branch would be frozen into the graph.
            hidden = (
                output if kept is None or index < self.undroppable_layers else torch.where(kept[index], output, hidden)
            )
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

    def _begin(self, hidden: Tensor, lengths: Tensor | None) -> tuple[Tensor, Any]:
        """The first layer's input, and what it gets in the place of an earlier layer's third result."""
        hidden = hidden + self.pos_conv_embed(hidden, lengths if self.exact_padding else None)
        return self.dropout(hidden if self.norm_comes_last else self.layer_norm(hidden)), None


class EncoderStableLayerNorm(Encoder):
    norm_comes_last = True


class AdapterLayer(Ported):
    def forward(self, hidden_states: Tensor) -> Tensor:
        """A gated convolution of `[B, C, T]`, spelled out because Gaudi lists `glu` for fp32 only."""
        values, gates = self.conv(hidden_states).chunk(2, dim=1)
        return values * gates.sigmoid()


class Adapter(Ported):
    def forward(self, hidden_states: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Downsample `[B, T, C]`. No layer is ever dropped here: in stock that changes the number of frames."""
        hidden = hidden_states if self.proj is None else self.proj_layer_norm(self.proj(hidden_states))
        for layer in self.layers:
            hidden = layer(zero_padding(hidden, lengths).transpose(1, 2)).transpose(1, 2)
            if lengths is not None:
                conv = layer.conv
                lengths = conv_output_lengths(lengths + 2 * conv.padding[0], conv.kernel_size, conv.stride)
        return hidden
