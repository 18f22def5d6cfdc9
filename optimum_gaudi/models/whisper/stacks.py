"""The encoder and the decoder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions

from ...compat import CACHE_FIELD
from ...errors import UsageError
from ..port import PortedModel, passing_on
from .cache import FixedMemory, Memory, StockMemory, causal_mask


class _Stack(PortedModel):
    stands_alone = False

    def _run_layers(self, hidden: Tensor, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
        """The last state, then on request all states, and each kind of attention weights."""
        with_weights, with_states = (
            getattr(self.config, name) if options.get(name) is None else options[name]
            for name in ("output_attentions", "output_hidden_states")
        )
        if any(value is not None for name, value in options.items() if name.endswith("head_mask")):
            raise UsageError("Head masks are not supported. Drop them, or use the model without the adapter.")
        hidden, kept = F.dropout(hidden, self.dropout, self.training), None
        if self.training and self.layerdrop > 0:
            kept = torch.rand(len(self.layers), dtype=torch.float32, device=hidden.device) >= self.layerdrop
        states, weights = [], []
        for index, layer in enumerate(self.layers):
            if with_states:
                states.append(hidden)
            output, *layer_weights = layer(hidden, *arguments, with_weights)
            # A dropped layer still runs: a branch would be frozen into the graph.
            hidden = output if kept is None else torch.where(kept[index], output, hidden)
            weights.append(layer_weights)
        hidden = self.layer_norm(hidden)
        kinds = [None if kind[0] is None else kind for kind in zip(*weights)]  # noqa: B905
        return hidden, (*states, hidden) if with_states else None, *kinds


class Encoder(_Stack):
    @passing_on("head_mask")
    def forward(
        self,
        input_features: Tensor,
        attention_mask: Tensor | None = None,
        *,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        """Whisper encodes the whole window, padding included, so `attention_mask` is unused as in stock."""
        expected = self.config.max_source_positions * self.conv1.stride[0] * self.conv2.stride[0]
        if input_features.shape[-1] != expected:
            raise UsageError(
                f"Whisper takes {expected} feature frames, not {input_features.shape[-1]}. Pad them to that."
            )
        hidden = F.gelu(self.conv2(F.gelu(self.conv1(input_features)))).transpose(1, 2).contiguous()
        hidden = hidden + self.embed_positions(torch.arange(hidden.shape[1], device=hidden.device))
        hidden, states, weights = self._run_layers(hidden, (), options)
        output = BaseModelOutput(last_hidden_state=hidden, hidden_states=states, attentions=weights)
        return self._as_requested(output, return_dict)


class Decoder(_Stack):
    @passing_on("head_mask", "cross_attn_head_mask")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        *,
        cache: Any = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        use_cache: bool | None = None,
        cache_position: Tensor | None = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        """Takes transformers' dynamic and static caches, under the name that any release has for them."""
        if (input_ids is None) == (inputs_embeds is None):
            raise UsageError("The decoder needs its input once. Pass decoder_input_ids or decoder_inputs_embeds.")
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        use_cache = self.config.use_cache if use_cache is None else use_cache
        if self.training and self.layers[0].gradient_checkpointing:
            use_cache, cache = False, None  # Each recomputation would add to it.
        if use_cache and (cache is None or (isinstance(cache, DynamicCache) and cache.get_seq_length() == 0)):
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())

        memory: Memory
        if isinstance(cache, FixedMemory):
            memory = cache
        else:
            memory = StockMemory(cache, hidden.shape[1], cache_position, hidden.device)
            beyond = isinstance(memory.past, int) and memory.past + hidden.shape[1] > self.max_target_positions
            if position_ids is None and beyond:
                raise UsageError(f"The decoder takes {self.max_target_positions} tokens at most. Shorten the text.")
        positions = memory.positions[None] if position_ids is None else position_ids
        hidden = hidden + F.embedding(positions, self.embed_positions.weight)
        cross_attends = encoder_hidden_states is not None or memory is cache
        arguments = (causal_mask(memory, attention_mask), encoder_hidden_states, memory, cross_attends)
        hidden, states, weights, cross_weights = self._run_layers(hidden, arguments, options)
        output = BaseModelOutputWithPastAndCrossAttentions(
            last_hidden_state=hidden,
            hidden_states=states,
            attentions=weights,
            cross_attentions=cross_weights,
            **{CACHE_FIELD: cache if use_cache else None},
        )
        return self._as_requested(output, return_dict)
