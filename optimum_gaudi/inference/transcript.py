"""What a clip says, and when."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from ..data.text.spelling import UNSPACED

_SPACE_INSIDE_UNSPACED = regex.compile(rf"(?<={UNSPACED}[\p{{M}}\u3001\u3002\uff01\uff0c\uff1f]*) (?={UNSPACED})")
_NEEDS_NO_SPACE = regex.compile(rf"\s|{UNSPACED}|[\u3000-\u303f\uff00-\uffef]")


class Word(NamedTuple):
    word: str
    start: float
    """Seconds from the start of the clip."""
    end: float
    confidence: float
    """The mean of the model's probabilities for its tokens."""


class _Span(NamedTuple):
    text: str
    start: float
    end: float


class Segment(_Span):
    """It unpacks as text, start and end. The figures, which are those of its window, are attributes only."""

    avg_logprob: float | None = None
    compression_ratio: float | None = None
    no_speech_prob: float | None = None
    temperature: float | None = None

    def with_figures(self, **figures: float) -> "Segment":
        segment = Segment(*self)
        vars(segment).update(vars(self), **figures)
        return segment

    def as_row(self) -> dict[str, Any]:
        return self._asdict() | vars(self)


@dataclass(frozen=True)
class Transcript:
    text: str
    duration: float
    """Seconds of audio that were decoded."""
    words: tuple[Word, ...] = ()
    """From a CTC model, and from Whisper on request."""
    segments: tuple[Segment, ...] | None = None
    """From Whisper, as is the language's code."""
    language: str | None = None
    skipped: float = 0.0
    """Seconds that were taken for no speech."""


def join_segments(texts: Iterable[str]) -> str:
    """With the spaces that the model wrote, and one more only where two spaced words would run together."""
    pieces = [" "]
    for text in texts:
        pieces += [text] if _NEEDS_NO_SPACE.search(pieces[-1][-1:] + text[:1]) else [" ", text]
    return "".join(pieces).strip()


def join_words(words: Iterable[str]) -> str:
    return _SPACE_INSIDE_UNSPACED.sub("", " ".join(words))
