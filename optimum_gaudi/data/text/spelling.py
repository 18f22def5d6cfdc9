"""What each token of a vocabulary writes, and where its words begin."""

import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import regex

from .subwords import has_subwords, written_by
from .vocabulary import LabelEncoder

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc]"
"""A character of a script that puts no spaces between words."""
_STARTS_A_WORD = regex.compile(rf"(?!\p{{M}}){UNSPACED}")
_SPACE_INSIDE_UNSPACED = regex.compile(rf"(?<={UNSPACED}[\p{{M}}\u3001\u3002\uff01\uff0c\uff1f]*) (?={UNSPACED})")
_SILENT = regex.compile(r"[\p{P}--['\-]]+", regex.V1)


class Spelling:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.blank, vocabulary = tokenizer, tokenizer.pad_token_id, tokenizer.get_vocab()
        if has_subwords(tokenizer):
            written = {id: written_by(tokenizer, token) for token, id in vocabulary.items()}
        elif (space := vocabulary.get(getattr(tokenizer, "word_delimiter_token", None), vocabulary.get(" "))) is None:
            written = {id: f" {token}" for token, id in vocabulary.items()}  # As among phonemes, each is a word.
        else:
            written = {id: token for token, id in vocabulary.items()} | {space: " "}
        # In a script without spaces, too.
        written |= {id: f" {text}" for id, text in written.items() if _STARTS_A_WORD.match(text)}
        self.written = written
        """With a space before each that begins a word."""
        self.starts = frozenset(id for id, text in written.items() if text.startswith(" ") and id != self.blank)
        self.spaces = frozenset(id for id in self.starts if written[id] == " ")
        """Those that write nothing but the end of a word."""
        self.letters = {id: _SILENT.sub("", text.strip()) for id, text in written.items()}
        """Without punctuation, which no language model's words have."""

    @cached_property
    def encoder(self) -> LabelEncoder:
        return LabelEncoder(self.tokenizer)

    def words(self, ids: Iterable[int]) -> list[str]:
        return "".join(" " * (id in self.starts) + self.letters.get(id, "") for id in ids).split()

    def tokens(self, text: str, language: str | None = None) -> tuple[list[int], int]:
        """Those that spell `text`, and how many of its characters have none. An accent that is lacking is dropped."""
        if unknown := self.encoder.coverage([text], [language]).unknown:
            lacking = {mark for token in unknown for mark in token + token.swapcase()}
            text = "".join(_bare(each) if each in lacking else each for each in unicodedata.normalize("NFC", text))
            unknown = self.encoder.coverage([text], [language]).unknown
        ids = [id for id in self.encoder.encode(text, language) if id != self.tokenizer.unk_token_id]
        return [] if self.spaces.issuperset(ids) else ids, unknown.total()


def join_words(words: Iterable[str]) -> str:
    return _SPACE_INSIDE_UNSPACED.sub("", " ".join(words))


def _bare(character: str) -> str:
    return "".join(each for each in unicodedata.normalize("NFKD", character) if not unicodedata.combining(each))
