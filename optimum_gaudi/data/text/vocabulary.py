"""Turning transcripts into CTC labels: with a checkpoint's vocabulary, or one built from the text."""

import json
import re
import tempfile
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import Wav2Vec2CTCTokenizer

from ...errors import UsageError, some_of


def clean(text: str, ignored: str) -> str:
    """Composed accents, plain apostrophes and single spaces, without the `ignored` characters."""
    text = unicodedata.normalize("NFC", text).translate(dict.fromkeys(map(ord, ignored)))
    return " ".join(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())


def is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


@cache
def _punctuation() -> list[str]:
    return list(filter(is_punctuation, map(chr, range(0x20000))))


@dataclass(frozen=True)
class Coverage:
    """How well a vocabulary spells some text."""

    characters: int
    unknown: Counter[str]
    dropped_punctuation: Counter[str]

    @property
    def unknown_share(self) -> float:
        return self.unknown.total() / max(self.characters, 1)


def list_characters(counts: Counter[str]) -> str:
    return some_of([f"{character!r} ({count})" for character, count in counts.most_common()], 10)


class LabelEncoder:
    """Spells text in a tokenizer's own case. Stock turns a whole corpus in the other case into `<unk>`."""

    def __init__(self, tokenizer: Any, ignored: str = "") -> None:
        self.tokenizer, self.ignored = tokenizer, ignored
        self._known = {token for token in tokenizer.get_vocab() if len(token) == 1} | {" "}
        has_upper, has_lower = (any(map(is_case, self._known)) for is_case in (str.isupper, str.islower))
        self._case = str if has_upper == has_lower else str.upper if has_upper else str.lower
        long_tokens = [re.escape(token) for token in tokenizer.get_vocab() if len(token) > 1]
        self._long_token = re.compile("|".join(long_tokens) or "(?!)", re.IGNORECASE)
        self._separators = {ord(mark): " " for mark in _punctuation() if mark not in self._known}
        self._typecode = "B" if max(tokenizer.get_vocab().values()) < 256 else "I"
        # Between two others, as a space at either end would be stripped.
        self._id_of = cache(lambda character: self._tokenize(f"0{character}0")[1])

    def encode(self, text: str) -> Sequence[int]:
        """Label ids. Unknown punctuation separates words; any other unknown character becomes the unknown token."""
        spelled = " ".join(self._spell(text).translate(self._separators).split())
        if type(self.tokenizer) is not Wav2Vec2CTCTokenizer or self._long_token.search(spelled):
            return array("I", self._tokenize(spelled))
        # The tokenizer is asked once per character, not once per text: a corpus may have millions.
        return array(self._typecode, map(self._id_of, spelled))

    def _tokenize(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def coverage(self, texts: Iterable[str]) -> Coverage:
        counts = Counter(chain.from_iterable(map(self._spell, texts)))
        del counts[" "]
        strangers = Counter({character: n for character, n in counts.items() if character not in self._known})
        dropped = Counter({character: n for character, n in strangers.items() if self._is_dropped(character)})
        return Coverage(counts.total(), strangers - dropped, dropped)

    def _spell(self, text: str) -> str:
        return self._case(clean(text, self.ignored))

    def _is_dropped(self, character: str) -> bool:
        return character not in self._known and is_punctuation(character)


def check_ctc_head(config: Any, tokenizer: Any, name: str) -> None:
    """Raise unless a head of `config` has the tokenizer's blank, and a class for each token that spells text."""
    if config.pad_token_id != tokenizer.pad_token_id:
        raise UsageError(
            f"{name} has the CTC blank at {config.pad_token_id} in its config but at {tokenizer.pad_token_id} in its "
            f"tokenizer. Set the config's pad_token_id to {tokenizer.pad_token_id}, or build a new vocabulary."
        )
    # A tokenizer appends its start and end tokens to a vocabulary without them. No label or frame uses those.
    unused = {tokenizer.bos_token, tokenizer.eos_token} - {tokenizer.pad_token, tokenizer.unk_token}
    needed = 1 + max(id for token, id in tokenizer.get_vocab().items() if token not in unused)
    if config.vocab_size < needed:
        raise UsageError(
            f"{name} has a CTC head of {config.vocab_size} classes, but its tokenizer needs {needed}. "
            f"Load it with vocab_size={len(tokenizer)}, or build a new vocabulary."
        )


def build_tokenizer(
    texts: Iterable[str], ignored: str, pad: str, unknown: str, delimiter: str, language: str | None = None
) -> Any:
    """A tokenizer over the lower-cased characters of `texts`. The pad token, the CTC blank, has id 0."""
    characters = {character for text in texts for character in clean(text, ignored).lower()} - {" "}
    tokens = dict.fromkeys([pad, unknown, delimiter, *sorted(characters)])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vocab.json")
        vocabulary = {token: id for id, token in enumerate(tokens)}
        path.write_text(json.dumps({language: vocabulary} if language else vocabulary), encoding="utf-8")
        return Wav2Vec2CTCTokenizer(
            str(path),
            pad_token=pad,
            unk_token=unknown,
            word_delimiter_token=delimiter,
            bos_token=None,
            eos_token=None,
            target_lang=language,
        )
