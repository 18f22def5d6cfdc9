"""Whisper's rules for the next token, on tensors of fixed shape. transformers' read the sequence on the host."""

from typing import Any

import torch
from torch import Tensor

NEVER = -1e9
# The rows of the table. Whatever a row does not ban by itself depends on the tokens before.
_GIVEN, _UNTIMED, _UNTIMED_START, _TIMED, _TIMED_START, _SEGMENT_CLOSED, _MORE_IS_SAID = range(7)


class Rules:
    """Everything that differs between two calls is in tensors, so one graph serves all."""

    def __init__(self, config: Any, vocab_size: int, times: range, device: torch.device) -> None:
        self.timestamps = times
        self._times = torch.arange(times.start, times.stop, dtype=torch.int32, device=device)
        self._table = torch.zeros(7, vocab_size, dtype=torch.float32, device=device)
        self._not_a_language = torch.zeros(vocab_size, dtype=torch.float32, device=device)
        self.end = torch.zeros(1, dtype=torch.int32, device=device)

    def load(self, config: Any) -> None:
        """Follow the generation `config`."""
        table, first = torch.zeros(self._table.shape, dtype=torch.float32), self.timestamps.start

        def known(tokens: Any) -> list[int]:
            return [token for token in tokens or () if 0 <= token < table.shape[1]]

        table[_UNTIMED:, known(config.suppress_tokens)] = NEVER
        table[_UNTIMED_START : _TIMED_START + 1 : 2, known(config.begin_suppress_tokens)] = NEVER
        table[_TIMED:, first - 1] = table[_TIMED_START, :first] = table[_SEGMENT_CLOSED, : end_token(config)] = NEVER
        table[_TIMED_START : _SEGMENT_CLOSED + 1, self.timestamps.stop :] = NEVER
        table[_MORE_IS_SAID, end_token(config)] = NEVER
        if (latest := getattr(config, "max_initial_timestamp_index", None)) is not None:
            table[_TIMED_START, first + latest + 1 :] = NEVER
        not_a_language = torch.full_like(table[0], NEVER)
        not_a_language[known((getattr(config, "lang_to_id", None) or {}).values())] = 0
        self._table.copy_(table)
        self._not_a_language.copy_(not_a_language)
        self.end.copy_(torch.tensor([end_token(config)], dtype=torch.int32))

    def languages(self, logits: Tensor) -> Tensor:
        return logits + self._not_a_language

    def allowed(
        self, logits: Tensor, recent: Tensor, largest: Tensor, count: Tensor, timed: Tensor, until: Tensor
    ) -> Tensor:
        """`logits` `[..., V]`, with about NEVER for each token that may not come next.

        Of the `count` tokens written so far, `recent` has the last two and `largest` the highest id, with -1 for none.
        While `count` is negative the prompt is being read, and nothing is banned.
        A segment that opens before the timestamp `until` must get text. All but `recent` are `[..., 1]`.
        """
        first, last, timed = self.timestamps.start, self.timestamps.stop, timed & (count >= 0)
        after_timestamp = timed & (recent[..., 1:] >= first)
        opens_text = after_timestamp & ((recent[..., :1] >= first) | (count < 2))
        closes_text = after_timestamp & ~opens_text
        row = (count >= 0).int() + (count == 0).int() + 2 * timed.int() + 2 * closes_text.int()
        row = torch.where(opens_text & (count > 1) & (largest < until), _MORE_IS_SAID, row)
        scores = self._table.index_select(0, row.flatten().long()).view_as(logits).add_(logits)
        if first == logits.shape[-1]:
            return scores
        # Time never runs backwards, and only the start of a segment may repeat the end of the one before.
        too_early = timed & (self._times < largest + (~closes_text).int())
        text, times = scores[..., :first], torch.where(opens_text | too_early, NEVER, scores[..., first:last])
        # All timestamps together compete with the best word.
        texts = [text, scores[..., last:]] if last < logits.shape[-1] else [text]
        best = torch.cat([each.amax(-1, keepdim=True) for each in texts], -1).amax(-1, keepdim=True)
        ban = (timed & (log_total(times) > best)).float() * NEVER
        return torch.cat([text + ban, times, *(added + ban for added in texts[1:])], -1)


def log_total(logits: Tensor) -> Tensor:
    """`logsumexp` `[..., 1]`, from kernels that the card has and a CPU is fast at."""
    return logits.amax(-1, keepdim=True) - logits.log_softmax(-1).amax(-1, keepdim=True)


def timestamp_tokens(model: Any) -> range:
    """One per frame of the encoder, and one for its end. Tokens that were added to the vocabulary lie above them."""
    untimed, size = getattr(model.generation_config, "no_timestamps_token_id", None), model.config.vocab_size
    first = size if untimed is None else min(untimed + 1, size)
    return range(first, min(first + model.config.max_source_positions + 1, size))


def end_token(config: Any) -> int:
    end = config.eos_token_id
    return end[0] if isinstance(end, list) else end
