"""What a clip says, and when. Pickled results name this module, so it keeps its name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from ..data.text.spelling import UNSPACED

ENDS_A_SENTENCE = regex.compile(r"[.?!\u3002\uff1f\uff01\u0964\u061f][\p{Pe}\p{Pf}\"']*$")
_NEEDS_NO_SPACE = regex.compile(rf"\s|{UNSPACED}|[\u3000-\u303f\uff00-\uffef]")
_FURTHEST_WORD = 42


class Word(NamedTuple):
    """It unpacks as word, start, end and confidence."""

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
    """It unpacks as text, start and end. The rest, which is that of its window, are attributes only."""

    language: str | None = None
    avg_logprob: float | None = None
    compression_ratio: float | None = None
    no_speech_prob: float | None = None
    temperature: float | None = None

    def __new__(cls, text: str, start: float, end: float, **attributes: Any) -> "Segment":
        vars(segment := super().__new__(cls, text, start, end)).update(attributes)
        return segment

    def to_row(self) -> dict[str, Any]:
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
    warnings: tuple[str, ...] = ()
    """A sentence on each thing that was repaired or left out."""

    def to_row(self) -> dict[str, Any]:
        """Its part of a line of `--format jsonl`."""
        row: dict[str, Any] = {"duration": self.duration, "text": self.text}
        if self.segments is not None or self.language or self.skipped:
            segments = None if self.segments is None else [segment.to_row() for segment in self.segments]
            row |= {"language": self.language, "skipped": self.skipped, "segments": segments}
        if self.words or not self.segments:
            row["words"] = [word._asdict() for word in self.words]
        return row | {"warnings": list(self.warnings)}

    @staticmethod
    def from_row(row: Mapping[str, Any]) -> "Transcript":
        """From a line of `--format jsonl`, as any release wrote it. Keys such as `id` are passed over."""
        words, segments = (
            (Word(*(each[key] for key in Word._fields)) for each in row.get("words", ())),
            row.get("segments"),
        )
        segments = None if segments is None else tuple(Segment(**each) for each in segments)
        rest = row.get("language"), row.get("skipped", 0.0), tuple(row.get("warnings", ()))
        return Transcript(row["text"], row["duration"], tuple(words), segments, *rest)


def join_segments(texts: Iterable[str]) -> str:
    """With the spaces that the model wrote, and one more only where two spaced words would run together."""
    pieces = [" "]
    for text in texts:
        pieces += [text] if _NEEDS_NO_SPACE.search(pieces[-1][-1:] + text[:1]) else [" ", text]
    return "".join(pieces).strip()


def as_written(transcript: Transcript) -> list[Word]:
    """Each word with the space that the text has before it, if any."""
    words, position = [], 0
    for word in transcript.words:
        start = transcript.text.find(word.word, position, position + len(word.word) + _FURTHEST_WORD)
        words.append(word._replace(word=f" {word.word}" if start != position else word.word))
        position = position if start < 0 else start + len(word.word)
    return words
