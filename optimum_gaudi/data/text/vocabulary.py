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
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import Any

from transformers import Wav2Vec2CTCTokenizer

from ...errors import UsageError, some_of
from ...temporary import temporarily
from .casing import lower, upper
from .subwords import has_subwords, subwords_of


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
        self.tokenizer, self.ignored, vocabulary = tokenizer, ignored, tokenizer.get_vocab()
        unwritten = {tokenizer.pad_token, tokenizer.bos_token, tokenizer.eos_token}
        self._ids = {token: id for token, id in vocabulary.items() if token not in unwritten}
        self._unknown = self._ids.get(tokenizer.unk_token)
        self._delimiter = getattr(tokenizer, "word_delimiter_token", None) or ""
        if self._delimiter in self._ids:
            self._ids[" "] = self._ids[self._delimiter]
        letters = [token for token in self._ids if len(token) == 1 or token.isalpha()]
        has_upper, has_lower = (any(map(is_case, letters)) for is_case in (str.isupper, str.islower))
        self._case = None if has_upper == has_lower else upper if has_upper else lower
        self.is_cased = has_upper and has_lower
        long_tokens = sorted((token for token in self._ids if len(token) > 1), key=len, reverse=True)
        self._long_token = re.compile(f"({'|'.join(map(re.escape, long_tokens)) or '(?!)'})")
        self._dropped = {mark for mark in _punctuation() if mark not in self._ids}
        # A bar that someone typed, as for the Hindi full stop, is no more than a space.
        bars = {self._delimiter} if len(self._delimiter) == 1 else set()
        self._separators = dict.fromkeys(map(ord, self._dropped | bars), " ")
        self._typecode = "B" if max(vocabulary.values()) < 256 else "I"

    def encode(self, text: str, language: str | None = None) -> Sequence[int]:
        """Label ids. Unknown punctuation separates words; any other unknown character becomes the unknown token."""
        ids = (self._ids.get(token, self._unknown) for token in self._tokens(self._spell(text, language)))
        return array(self._typecode, (id for id in ids if id is not None))

    def unknown_in(self, text: str, language: str | None) -> Counter[str]:
        """What `encode` has no label for, apart from punctuation."""
        tokens = self._tokens(self._spell(text, language))
        return Counter(token for token in tokens if token not in self._ids)

    def coverage(self, texts: Iterable[str], languages: Iterable[str | None] = ()) -> Coverage:
        """Of the very tokens that `encode` looks up."""
        tokens, marks = Counter[str](), Counter[str]()
        for text, language in zip_longest(texts, languages):
            tokens.update(found := self._tokens(spelled := self._spell(text, language)))
            if not self._dropped.isdisjoint(spelled):
                marks += Counter(filter(self._dropped.__contains__, spelled)) - Counter("".join(found))
        tokens.pop(" " if " " in self._ids else "", None)
        unknown = Counter({token: count for token, count in tokens.items() if token not in self._ids})
        characters = (
            sum(len(each) * tokens[each] for each in tokens) if has_subwords(self.tokenizer) else tokens.total()
        )
        return Coverage(characters + marks.total(), unknown, marks)

    def spaced_like(self, reference: str, hypothesis: str) -> str:
        """Decoding joins phonemes, so against a `reference` of tokens they are taken apart again."""
        if type(self.tokenizer) is not Wav2Vec2CTCTokenizer or not self._is_in_tokens(self._spell(reference, None)):
            return hypothesis
        pieces = self._long_token.split(self._spell(hypothesis, None))
        return " ".join(piece if index % 2 else " ".join(piece) for index, piece in enumerate(pieces))

    def _spell(self, text: str, language: str | None) -> str:
        text = clean(text, self.ignored)
        return self._case(text, language or getattr(self.tokenizer, "target_lang", None)) if self._case else text

    def _is_in_tokens(self, text: str) -> bool:
        """As phonemes are written."""
        words = text.split()
        return any(len(word) > 1 and word != self.tokenizer.unk_token for word in words) and self._ids.keys() >= set(
            words
        )

    def _tokens(self, text: str) -> Sequence[str]:
        if has_subwords(self.tokenizer):
            return subwords_of(self.tokenizer, " ".join(text.translate(self._separators).split()))
        pieces = self._long_token.split(text)
        if not (is_in_tokens := len(pieces) > 1 and self._is_in_tokens(text)):
            pieces[::2] = [piece.translate(self._separators) for piece in pieces[::2]]
            text = " ".join("".join(pieces).split())
        if len(pieces) == 1 and type(self.tokenizer) is Wav2Vec2CTCTokenizer:
            return text  # The tokenizer would take far longer to say so, and a corpus may have millions of texts.
        if hasattr(self.tokenizer, "do_phonemize"):
            if is_in_tokens or not (self.tokenizer.do_phonemize and find_spec("phonemizer")):
                return text.split()
            return self.tokenizer.phonemize(text.lower()).split()
        with temporarily(self.tokenizer, "do_lower_case", False):  # Which makes it write capitals.
            return self.tokenizer.tokenize(text)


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
    characters = {character for text in texts for character in lower(clean(text, ignored))} - {" "}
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
