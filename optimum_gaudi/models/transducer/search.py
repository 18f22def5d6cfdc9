"""Greedy decoding. Each method in `GRAPHS` becomes one graph, which advances the same buffers in place."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.precision import full_precision
from .boosting import Tables

TOKEN, FRAME, ADVANCE, PROBABILITY = range(4)
"""The columns of a step in the trace."""
IDLE = -1
"""The token of a slot that has ended."""


class Search:
    """Each slot walks through the frames of one clip."""

    GRAPHS = ("admit", "load", "step")

    def __init__(
        self, model: Any, slots: int, frames: int, history: int, takes_hotwords: bool, is_static: bool
    ) -> None:
        """A clip has up to so many `frames`, and the trace shows the latest `history` steps."""
        config, device, self.model, self._most_frames = model.config, model.device, model, frames
        integers = partial(torch.zeros, dtype=torch.int32, device=device)
        floats = partial(torch.zeros, dtype=torch.float32, device=device)
        # What is never used then costs a CPU no memory.
        new = partial(torch.zeros if is_static else torch.empty, device=device)
        self._frames = new(slots * frames, config.decoder_hidden_size, dtype=model.dtype)
        self._memory = floats(slots, 2 * config.num_decoder_layers + 1, config.decoder_hidden_size)
        self._counters, self._trace = integers(slots, 6), floats(slots, history, 4)
        """A slot's position, length, tokens on this frame, token yet to be fed, table of hotwords, and node there."""
        self._durations = torch.tensor(model.durations, dtype=torch.int32).to(device)
        self._is_blank = (torch.arange(config.vocab_size) == config.blank_token_id).to(device)
        self._tables = Tables(slots, config.vocab_size, partial(new, dtype=torch.int32)) if takes_hotwords else None
        self.loaded: dict[Any, int] = {}
        """The table that holds each list of hotwords."""
        self.slots, self.boosts = slots, takes_hotwords
        """What a step covers. Where a new shape is free, the loop lowers these to what is in use."""

    def admit(self, encoded: Tensor, settings: Tensor) -> Tensor:
        """Begin each row of `encoded` `[B, T, H]`, with its slot, length and table in `settings` `[B, 3]`."""
        slots, lengths, tables = settings.unbind(1)
        rows = slots[:, None] * self._most_frames + torch.arange(encoded.shape[1], device=slots.device)
        self._frames.index_copy_(0, rows.flatten().long(), encoded.flatten(0, 1).to(self._frames.dtype))
        zeros, blank = torch.zeros_like(slots), torch.full_like(slots, self.model.config.blank_token_id)
        self._counters.index_copy_(0, slots.long(), torch.stack([zeros, lengths, zeros, blank, tables, zeros], 1))
        self._memory.index_copy_(0, slots.long(), self._memory.new_zeros(len(slots), *self._memory.shape[1:]))
        return slots + 1

    def load(self, table: Tensor, starts: Tensor, arcs: Tensor) -> Tensor:
        assert self._tables is not None
        self._tables.load(table, starts, arcs)
        return table + 1

    def step(self) -> Tensor:
        """One token or blank for each slot. Returns the trace `[slots, history, 4]`, which ends with this step."""
        config, counters, memory, trace = (
            self.model.config,
            *map(self._used, (self._counters, self._memory, self._trace)),
        )
        position, length, run, unfed, table, node = counters.unbind(1)
        with full_precision(position.device):
            fed = torch.where(
                (unfed != IDLE)[:, None, None], self.model.decoder.step(unfed.clamp(min=0), memory), memory
            )
            slots = torch.arange(len(position), dtype=torch.int32, device=position.device)
            frame = self._frames.index_select(0, slots * self._most_frames + position.clamp(max=self._most_frames - 1))
            logits = self.model.join(frame, fed[:, -1]).float()
            text = logits[:, : config.vocab_size]
            token, is_busy = text.argmax(-1).int(), position < length
            writes = is_busy & (token != config.blank_token_id)
            # The model alone decides whether to write, and for how long.
            if self.boosts and self._tables is not None:
                boosted, following = self._tables.choose(torch.where(self._is_blank, -1e30, text), table, node)
                token, node = torch.where(writes, boosted, token), torch.where(writes, following, node)
            advance = torch.zeros_like(position)
            if self.model.durations:
                advance = self._durations.index_select(0, logits[:, config.vocab_size :].argmax(-1))
            must_move = ~writes | (run + 1 >= config.max_symbols_per_step)
            advance = torch.where(is_busy, torch.maximum(advance, must_move.int()), 0)
            probability = text.softmax(-1).gather(1, token.long()[:, None])[:, 0]
            columns = torch.where(is_busy, token, IDLE).float(), position.float(), advance.float(), probability
            shown = torch.cat([trace[:, 1:], torch.stack(columns, 1)[:, None]], 1)
        run, unfed = torch.where(advance > 0, 0, run + writes.int()), torch.where(writes, token, IDLE)
        counters.copy_(torch.stack([position + advance, length, run, unfed, table, node], 1))
        memory.copy_(fed)
        trace.copy_(shown)
        return shown

    def _used(self, tensor: Tensor) -> Tensor:
        return tensor if len(tensor) == self.slots else tensor[: self.slots]
