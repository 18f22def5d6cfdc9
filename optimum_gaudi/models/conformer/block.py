"""The conformer block, and a stack of them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.lengths import zero_padding
from ..batch_norm import batch_norm
from ..port import Ported
from ..wav2vec2 import encoder
from . import attention

Shared = tuple[Tensor | None, Tensor | None]
"""What every block reads: the rows' lengths and the position encodings."""


def gated(hidden: Tensor) -> Tensor:
    """GLU on `[B, T, 2C]`, spelled out because Gaudi lists it for fp32 only."""
    values, gates = hidden.chunk(2, dim=2)
    return values * gates.sigmoid()


def over_time(convolution: Any, hidden: Tensor) -> Tensor:
    """For `[B, T, C]`."""
    return convolution(hidden.transpose(1, 2)).transpose(1, 2)


class Pointwise(nn.Conv1d):
    """A convolution of one tap as a matmul, which leaves the channels last in memory."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(input.transpose(1, 2), weight.squeeze(2), bias).transpose(1, 2)


class Convolution(Ported):
    heavy_layers = (("pointwise_conv1", None), ("depthwise_conv", None), ("pointwise_conv2", None))
    stock_masks = False
    """Whether stock, too, hides the padding from the depthwise convolution."""

    def adopt_children(self) -> None:
        for module in (*self.pointwise_conv1.modules(), *self.pointwise_conv2.modules()):
            if type(module) is nn.Conv1d and module.kernel_size == (1,):
                module.__class__ = Pointwise

    def forward(self, hidden_states: Tensor, lengths: Tensor | None = None) -> Tensor:
        hidden = gated(over_time(self.pointwise_conv1, self.layer_norm(hidden_states)))
        hidden = zero_padding(hidden, lengths if self.exact_padding or self.stock_masks else None)
        hidden = self.activation(self._mix(hidden, lengths if self.exact_padding else None))
        return self.dropout(over_time(self.pointwise_conv2, hidden))

    def _mix(self, hidden: Tensor, lengths: Tensor | None) -> Tensor:
        """The depthwise convolution and its norm."""
        return batch_norm(self.batch_norm, over_time(self.depthwise_conv, hidden), lengths)


class Block(Ported):
    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None, output_attentions: bool, shared: Shared
    ) -> tuple[Tensor, Tensor | None, Shared]:
        lengths, positions = shared
        hidden = torch.add(hidden_states, self.ffn1(self.ffn1_layer_norm(hidden_states)), alpha=0.5)
        normed = self.self_attn_layer_norm(hidden)
        context, weights = self.self_attn(normed, attention_mask, output_attentions, positions)
        hidden = hidden + self.self_attn_dropout(context)
        hidden = hidden + self.conv_module(hidden, lengths)
        hidden = torch.add(hidden, self.ffn2(self.ffn2_layer_norm(hidden)), alpha=0.5)
        return self.final_layer_norm(hidden), weights, shared


class Encoder(encoder.Encoder):
    def adopt_children(self) -> None:
        for layer in self.layers:
            layer.self_attn.config = self.config  # Where it finds its attention implementation.

    def _begin(self, hidden: Tensor, lengths: Tensor | None) -> tuple[Tensor, Any]:
        return self.dropout(hidden), (lengths, None if self.embed_positions is None else self.embed_positions(hidden))


# For `family_port`. The rotary class has had two names.
PARTS: dict[str, type[Ported]] = {
    "Encoder": Encoder,
    "EncoderLayer": Block,
    "ConvolutionModule": Convolution,
    "SelfAttention": attention.Attention,
    "RelPositionalEmbedding": attention.Sinusoids,
    "RotaryEmbedding": attention.Rotations,
    "RotaryPositionalEmbedding": attention.Rotations,
}
