"""Transformer layers that return their attention weights in one way on every transformers release.

Each also hands a position bias on to the next, which only WavLM uses.
"""

from torch import Tensor

from ..attention import MultiHead, attend
from ..port import Ported

Result = tuple[Tensor, Tensor | None, Tensor | None]
"""Hidden states, attention weights and the position bias."""


class Attention(MultiHead):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool = False,
        position_bias: Tensor | None = None,
    ) -> Result:
        """Self-attention over `[B, T, C]` with a boolean key mask `[B, 1, 1, T]`, or an additive one."""
        query, key, value = (self._split_heads(each(hidden_states)) for each in (self.q_proj, self.k_proj, self.v_proj))
        context, weights = attend(self, query, key, value, attention_mask, self.scaling, output_attentions)
        return self.out_proj(context), weights, position_bias


class FeedForward(Ported):
    heavy_layers = (("intermediate_dense", "intermediate_act_fn"), ("output_dense", None))

    def forward(self, hidden_states: Tensor) -> Tensor:
        inner = self.intermediate_act_fn(self.intermediate_dense(hidden_states))
        return self.output_dropout(self.output_dense(self.intermediate_dropout(inner)))


class EncoderLayer(Ported):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool = False,
        position_bias: Tensor | None = None,
    ) -> Result:
        context, weights, bias = self.attention(hidden_states, attention_mask, output_attentions, position_bias)
        hidden = self.layer_norm(hidden_states + self.dropout(context))
        return self.final_layer_norm(hidden + self.feed_forward(hidden)), weights, bias


class EncoderLayerStableLayerNorm(Ported):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool = False,
        position_bias: Tensor | None = None,
    ) -> Result:
        normed = self.layer_norm(hidden_states)
        context, weights, bias = self.attention(normed, attention_mask, output_attentions, position_bias)
        hidden = hidden_states + self.dropout(context)
        hidden = hidden + self.feed_forward(self.final_layer_norm(hidden))
        adapter = getattr(self, "adapter_layer", None)
        return hidden if adapter is None else hidden + adapter(hidden), weights, bias
