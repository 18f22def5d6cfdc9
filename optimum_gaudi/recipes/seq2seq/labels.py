"""Labels that keep what Whisper knows: its letter case, and its timestamps."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...data.text.casing import is_all_capitals, lower
from ...data.utterance import Utterance
from ...errors import UsageError
from ...models.frontend import Frontend
from ...models.whisper.prompts import untimed_token

TIMESTAMP_SHARE = 0.5


class LabelStyle(NamedTuple):
    """Its defaults are optimum-habana's, and so those of a run whose checkpoint names none."""

    do_lower_case: bool = True
    timestamp_share: float = 0.0

    @classmethod
    def suiting(cls, clips: Sequence[Utterance], tokenizer: Any, frontend: Frontend) -> "LabelStyle":
        """For a new run."""
        share = TIMESTAMP_SHARE if _has_timestamps(tokenizer, frontend) else 0.0
        return cls(is_all_capitals(clip.text or "" for clip in clips), share)

    @classmethod
    def recorded_in(cls, flags: Mapping[str, Any]) -> "LabelStyle":
        return cls(**{name: flags[f"--{name}"] for name in cls._fields if f"--{name}" in flags})

    def as_flags(self) -> dict[str, Any]:
        return {f"--{name}": value for name, value in self._asdict().items()}

    def is_timed(self, clip: Utterance) -> bool:
        """By its id alone, so that other clips and a moved corpus change nothing."""
        draw = int.from_bytes(hashlib.sha256(ascii(clip.id).encode()).digest()[:4], "big")
        return bool(clip.text) and draw < self.timestamp_share * 2**32

    def encode(
        self,
        clips: Sequence[Utterance],
        languages: Sequence[str | None],
        prompts: Sequence[Sequence[int]],
        tokenizer: Any,
        frontend: Frontend,
    ) -> list[list[int]]:
        """`prompts` lack the start token, and ask for no timestamps. A timed clip is one segment from end to end."""
        if self.timestamp_share and not _has_timestamps(tokenizer, frontend):
            raise UsageError("This checkpoint has no timestamp tokens. Set --timestamp_share to 0.")
        texts = [clip.text or "" for clip in clips]
        if self.do_lower_case:
            texts = [lower(text, language) for text, language in zip(texts, languages, strict=True)]
        labels, config = [], frontend.config
        for clip, prompt, ids in zip(clips, prompts, _tokens(tokenizer, texts), strict=True):
            label = [*prompt, *ids]
            if self.is_timed(clip) and len(label) + 2 <= config.max_target_positions:
                share = min(clip.duration * frontend.sampling_rate / frontend.window, 1)
                zero, ticks = prompt[-1] + 1, max(round(share * config.max_source_positions), 1)
                label = [*prompt[:-1], zero, *ids, zero + ticks]
            labels.append([*label, tokenizer.eos_token_id])
        return labels


def _has_timestamps(tokenizer: Any, frontend: Frontend) -> bool:
    untimed, config = untimed_token(tokenizer), frontend.config
    return untimed is not None and untimed + 1 + config.max_source_positions < config.vocab_size


def _tokens(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Whisper starts its text with a space, unless that would be a token by itself, which decoding suppresses."""
    space = tokenizer.encode(" ", add_special_tokens=False)
    # A text that spells a special token is still text.
    options = {"add_special_tokens": False, "split_special_tokens": any("<|" in text for text in texts)}
    encoded = tokenizer([f" {text}" for text in texts], **options)["input_ids"] if texts else []
    return [ids[ids[:1] == space :] for ids in encoded]
