"""Whisper's rules for the next token, on tensors of fixed shape. transformers' read the sequence on the host."""

from typing import Any

import torch
from torch import Tensor

_NEVER = -1e9


class Rules:
    """Everything that differs between two calls is in tensors, so one graph serves all."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.ids = torch.arange(vocab_size, dtype=torch.int32, device=device)
        self._sets = torch.zeros(3, vocab_size, dtype=torch.bool, device=device)
        self._numbers = torch.zeros(3, dtype=torch.int32, device=device)

    def load(self, config: Any, timestamps: bool) -> None:
        """Follow the generation `config`."""
        size = len(self.ids)
        always, at_first, not_a_language = sets = torch.zeros(3, size, dtype=torch.bool)
        for mask, tokens in ((always, config.suppress_tokens), (at_first, config.begin_suppress_tokens)):
            mask[[token for token in tokens or () if 0 <= token < size]] = True
        not_a_language[:] = True
        not_a_language[list((getattr(config, "lang_to_id", None) or {}).values())] = False
        # Without timestamps no token is one, and none of their rules applies.
        first_timestamp = config.no_timestamps_token_id + 1 if timestamps else size
        if timestamps:
            always[first_timestamp - 1] = at_first[:first_timestamp] = True
            if (latest := getattr(config, "max_initial_timestamp_index", None)) is not None:
                at_first[first_timestamp + latest + 1 :] = True
        self._sets.copy_(sets)
        self._numbers.copy_(torch.tensor([first_timestamp, end_token(config), config.pad_token_id], dtype=torch.int32))

    @property
    def end_and_padding(self) -> tuple[Tensor, Tensor]:
        return self._numbers[1], self._numbers[2]

    def language(self, logits: Tensor) -> Tensor:
        return torch.where(self._sets[2], _NEVER, logits).argmax(-1).int()

    def next_token(self, logits: Tensor, written: Tensor, count: Tensor) -> Tensor:
        """The best allowed token `[B]`. `written` `[B, L]` has the `count` tokens so far at its end, and -1 before."""
        first_timestamp, end = self._numbers[0], self._numbers[1]
        is_timestamp = self.ids >= first_timestamp
        after_timestamp = written[:, -1:] >= first_timestamp
        opens_text = after_timestamp & ((written[:, -2:-1] >= first_timestamp) | (count < 2))
        closes_text = after_timestamp & ~opens_text
        # Time never runs backwards, and only the start of a segment may repeat the end of the one before.
        earliest = written.float().amax(-1, keepdim=True).int() + (~closes_text).int()
        banned = self._sets[0] | (self._sets[1] & (count == 0))
        banned = banned | (is_timestamp & (opens_text | (self.ids < earliest))) | (closes_text & (self.ids < end))
        scores = torch.where(banned, _NEVER, logits)
        # All timestamps together compete with the best word.
        timed = torch.where(is_timestamp, scores, _NEVER)
        peak = timed.amax(-1, keepdim=True)
        together = peak + (timed - peak).exp().sum(-1, keepdim=True).log()
        prefers_timestamp = together > torch.where(is_timestamp, _NEVER, scores).amax(-1, keepdim=True)
        return torch.where(prefers_timestamp, timed, scores).argmax(-1).int()


def end_token(config: Any) -> int:
    end = config.eos_token_id
    return end[0] if isinstance(end, list) else end
