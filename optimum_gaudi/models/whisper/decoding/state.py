"""The functions that decode. Each becomes one graph, which reads and advances the same buffers in place."""

from typing import Any

import torch
from torch import Tensor

from ....ops.precision import full_precision
from ..cache import FixedMemory
from .alignment import affinity, alignment_heads
from .memory import Buffers, PassMemory, StepMemory
from .rules import Rules, end_token, timestamp_tokens
from .sampling import Sampler
from .search import Search


class DecodingState:
    """A `slot` is a tensor `[1]`, so that one graph serves them all."""

    GRAPHS = ("encode", "detect", "prefill", "restart", "step", "align")

    def __init__(
        self, model: Any, slots: int, beams: int, autocast: torch.dtype | None, no_speech: int | None, is_static: bool
    ) -> None:
        device, self.length = model.device, model.config.max_target_positions
        self.model, self._autocast, self._no_speech = model, autocast, no_speech
        new = torch.zeros if is_static else torch.empty  # A slot that never runs then costs a CPU no memory.
        self._buffers = Buffers(
            model.config, slots, beams, lambda *shape: new(shape, dtype=autocast or model.dtype, device=device)
        )
        self._search, self._sampler = Search.idle(slots, beams, self.length, device), Sampler(device)
        self.rules = Rules(model.generation_config, model.config.vocab_size, timestamp_tokens(model), device)
        self.end, _, self._heads = self.constants_of(model)
        self.slots, self.positions, self.samples, self.confidences = slots, self.length, True, True
        """What the functions cover. Where a new shape is free, the loop lowers these to what is in use."""

    @staticmethod
    def constants_of(model: Any) -> tuple[Any, ...]:
        """What the graphs freeze of the generation config."""
        return end_token(model.generation_config), timestamp_tokens(model), alignment_heads(model)

    def encode(self, slot: Tensor, features: Tensor) -> Tensor:
        with self._precision():
            encoded = self.model.model.encoder(features, return_dict=True).last_hidden_state
            for index, layer in enumerate(self.model.model.decoder.layers):
                self._buffers.keep_encoded(index, slot, layer.encoder_attn.keys_and_values(encoded))
        return slot + 1

    def detect(self, slot: Tensor, start: Tensor, spans: Tensor) -> Tensor:
        """For each of `spans` `[N, 2]` of frames, the languages' log probabilities if only those frames were there.

        Each is a `start` token `[1, 1]` by itself, so one pass serves them all. Other tokens are ruled out.
        """
        memory, rows = PassMemory(self._buffers, slot, len(spans)), torch.arange(len(spans), device=spans.device).int()
        frames = torch.arange(self.model.config.max_source_positions, dtype=torch.int32, device=spans.device)
        memory.cross_mask = ((spans[:, :1] <= frames) & (frames < spans[:, 1:]))[None, None]
        tokens = start.expand(1, len(spans))
        alone = {"attention_mask": (rows[:, None] == rows)[None, None], "position_ids": torch.zeros_like(tokens)}
        return self.rules.languages(self._logits(self._hidden(tokens, memory, **alone))[0])

    def prefill(self, slot: Tensor, context: Tensor) -> Tensor:
        """Put `context` `[1, N]` into the cache in one pass. It may be padded at its end."""
        memory = PassMemory(self._buffers, slot, context.shape[1])
        with self._precision():
            self.model.model.decoder(context, cache=memory, use_cache=False, return_dict=True)
        for layer, pair in memory.pairs.items():
            self._buffers.remember(layer, slot, pair)
        return slot + 1

    def restart(self, slot: Tensor, tokens: Tensor, settings: Tensor) -> Tensor:
        self._search.restart(slot, tokens, settings)
        return slot + 1

    def step(self) -> Tensor:
        """Feed each beam its latest token and choose the next, be it the prompt's."""
        search, width = self._search.first(self.slots), self.positions * self._buffers.beams
        latest, columns = search.feed()
        masks = {"attention_mask": search.seen[:, None, :, :width], "position_ids": search.position.long()}
        logits = self._logits(self._hidden(latest, StepMemory(self._buffers, columns, width), **masks))
        with full_precision(logits.device):
            search.advance(logits, self.rules, self._sampler if self.samples else None, self._no_speech)
            return search.report()

    def align(self, slot: Tensor, tokens: Tensor, sizes: Tensor) -> Tensor:
        """For each of `tokens` `[1, N]`: the next one's probability, then that one's affinity to each frame.

        `sizes` says how many tokens and frames are real.
        """
        memory = PassMemory(self._buffers, slot, tokens.shape[1])
        hidden = self._hidden(tokens, memory)[0]
        probabilities = self._probabilities(hidden, tokens[0]) if self.confidences else hidden[:, :1].float() * 0
        with full_precision(hidden.device):
            scores = torch.stack([memory.cross_scores(layer, head) for layer, head in self._heads])
            frames = torch.arange(scores.shape[2], dtype=torch.int32, device=scores.device)
            return torch.cat(
                [probabilities, affinity(scores, memory.positions.int() < sizes[:1], frames < sizes[1:])], 1
            )

    def move(self, source: int, target: int) -> None:
        """Never a graph: it keeps the busy slots together where a step covers only those."""
        for tensor in (*self._buffers.tensors(), *vars(self._search).values()):
            tensor[target] = tensor[source]

    def _probabilities(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """`[N, 1]`: that of each next token, among the tokens of text."""
        logits, added = self._logits(hidden), self.rules.timestamps.stop
        text = logits[:, : self.end]
        text = torch.cat([text, logits[:, added:]], 1) if added < logits.shape[1] else text
        following = torch.cat([tokens[1:], tokens[:1]])
        following = torch.where(following < added, following.clamp(max=self.end - 1), following - added + self.end)
        with full_precision(text.device):
            return text.softmax(-1).gather(1, following[:, None])

    def _hidden(self, tokens: Tensor, memory: FixedMemory, **masks: Tensor) -> Tensor:
        with self._precision():
            output = self.model.model.decoder(tokens, cache=memory, use_cache=False, return_dict=True, **masks)
        return output.last_hidden_state

    def _logits(self, hidden: Tensor) -> Tensor:
        with self._precision():
            return self.model.proj_out(hidden).float()

    def _precision(self) -> Any:
        return torch.autocast(
            self.model.device.type, self._autocast or torch.bfloat16, enabled=self._autocast is not None
        )
