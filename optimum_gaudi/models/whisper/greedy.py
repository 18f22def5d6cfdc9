"""Batched greedy decoding as two static functions: one that encodes, and one that adds a token."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from ...ops.precision import full_precision
from .cache import FixedMemory
from .prompts import DETECT
from .rules import Rules, end_token


class GreedyState:
    """One batch size's buffers. The graphs take nothing from the host: they read and advance these in place."""

    def __init__(self, model: Any, rows: int, autocast: torch.dtype | None) -> None:
        device, length = model.device, model.config.max_target_positions
        self.model, self.autocast = model, autocast
        self.memory = FixedMemory(model.config, rows, autocast or model.dtype, device)
        self.rules = Rules(model.config.vocab_size, device)
        self.columns = torch.arange(length, dtype=torch.int32, device=device)
        self.tokens, self.written = (torch.zeros(rows, length, dtype=torch.int32, device=device) for _ in range(2))
        self.finished = torch.zeros(rows, dtype=torch.bool, device=device)
        self.prompt_length = torch.zeros(1, dtype=torch.int32, device=device)

    def start(self, prompts: Sequence[Sequence[int]], timestamps: bool, filler: Sequence[bool]) -> None:
        """Prompts are equally long."""
        config, begin = self.model.generation_config, len(prompts[0])
        tokens = torch.full(self.tokens.shape, end_token(config), dtype=torch.int32)
        tokens[:, :begin] = torch.tensor(prompts)
        self.rules.load(config, timestamps)
        self.tokens.copy_(tokens)
        self.finished.copy_(torch.tensor(filler))
        self.prompt_length.copy_(torch.tensor([begin], dtype=torch.int32))

    def read(self, begin: int, max_length: int) -> tuple[list[list[int]], list[list[int]]]:
        """Each row's prompt with its language filled in, and its tokens before the end."""
        rows, end = self.tokens.tolist(), end_token(self.model.generation_config)
        return [row[:begin] for row in rows], [list(takewhile(end.__ne__, row[begin:max_length])) for row in rows]

    def encode(self, features: Tensor) -> Tensor:
        with self._precision():
            encoded = self.model.model.encoder(features, return_dict=True).last_hidden_state
            for index, layer in enumerate(self.model.model.decoder.layers):
                self.memory.restart(index, layer.encoder_attn.keys_and_values(encoded))
        self.memory.positions.zero_()
        self.written.fill_(-1)
        return self.finished.all()

    def step(self) -> Tensor:
        """Feed each row its latest token and write the next, be it the prompt's. Returns whether all have ended."""
        position = self.memory.positions
        with self._precision():
            latest = self.tokens.index_select(1, position).long()
            hidden = self.model.model.decoder(latest, cache=self.memory, use_cache=False, return_dict=True)
            logits = self.model.proj_out(hidden.last_hidden_state[:, 0])
        with full_precision(logits.device):
            logits, count = logits.float(), position.int() + 1 - self.prompt_length
            end, padding = self.rules.end_and_padding
            given = self.tokens.index_select(1, position + 1)[:, 0]
            prompted = torch.where(given == DETECT, self.rules.language(logits), given)
            chosen = torch.where(self.finished, padding, self.rules.next_token(logits, self.written, count))
            token = torch.where(count < 0, prompted, chosen)[:, None]
            self.tokens.copy_(torch.where(self.columns == position.int() + 1, token, self.tokens))
            self.written.copy_(torch.cat([self.written[:, 1:], torch.where(count < 0, -1, token)], dim=1))
            self.finished.copy_(self.finished | ((chosen == end) & (count >= 0)))
            position.add_(1)
            return self.finished.all()

    def _precision(self) -> Any:
        return torch.autocast(
            self.model.device.type, self.autocast or torch.bfloat16, enabled=self.autocast is not None
        )
