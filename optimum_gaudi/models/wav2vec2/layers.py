"""Transformer layers that return their attention weights in one way on every transformers release.

Each also hands a position bias on to the next, which only WavLM uses.
"""

from torch import Tensor

from ...backends import backend_of
from ..attention import attend
from ..port import Ported

Result = tuple[Tensor, Tensor | None, Tensor | None]
"""Hidden states, attention weights and the position bias."""


class Attention(Ported):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool = False,
        position_bias: Tensor | None = None,
    ) -> Result:
        """Self-attention over `[B, T, C]` with a boolean key mask `[B, 1, 1, T]`, or an additive one."""
        linear = backend_of(hidden_states).linear
        query, key, value = map(self._split_heads, linear(hidden_states, [self.q_proj, self.k_proj, self.v_proj]))
        context, weights = attend(self, query, key, value, attention_mask, self.scaling, output_attentions)
        return linear(context, [self.out_proj])[0], weights, position_bias

    def _split_heads(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)


class FeedForward(Ported):
    def forward(self, hidden_states: Tensor) -> Tensor:
        linear = backend_of(hidden_states).linear
        (inner,) = linear(hidden_states, [self.intermediate_dense], self.intermediate_act_fn)
        return self.output_dropout(linear(self.intermediate_dropout(inner), [self.output_dense])[0])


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
