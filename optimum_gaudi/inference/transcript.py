"""What a clip says, and when. Pickled results name this module, so it keeps its name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from ..data.text.spelling import UNSPACED

_ABBREVIATION = regex.compile(
    r"\W*(?:(?i:mrs?|ms|drs?|prof|rev|hon|sen|gov|pres|gen|col|lt|maj|capt|cmdr|sgt|adm|st|mt|vs|sra?|mme|mlle|hr|fr|nr)"
    r"|(?!I)\p{Lu}|(?:\p{L}\.)+\p{L})\."
)
_ENDS_A_SENTENCE = regex.compile(r"[.?!\u3002\uff1f\uff01\u0964\u061f][\p{Pe}\p{Pf}\"']*$")
_NEEDS_NO_SPACE = regex.compile(rf"\s|{UNSPACED}|[\u3000-\u303f\uff00-\uffef]")
_FURTHEST_WORD = 42


class _WithAttributes:
    """A tuple whose newer fields are attributes, so that it unpacks as it always has."""

    speaker: str | None = None

    def __new__(cls, *values: Any, **keywords: Any) -> Any:
        own = {name: keywords.pop(name) for name in cls._fields if name in keywords}  # type: ignore[attr-defined]
        vars(made := super().__new__(cls, *values, **own)).update(keywords)
        return made

    def _replace(self, /, **changes: Any) -> Any:
        return type(self)(**self.to_row() | changes)

    def to_row(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True), **vars(self))  # type: ignore[attr-defined, call-overload]


class _Word(NamedTuple):
    word: str
    start: float
    """Seconds from the start of the clip."""
    end: float
    confidence: float
    """The mean of the model's probabilities for its tokens."""


class Word(_WithAttributes, _Word):
    """It unpacks as word, start, end and confidence. Its `speaker` is an attribute only."""


class _Span(NamedTuple):
    text: str
    start: float
    end: float


class Segment(_WithAttributes, _Span):
    """It unpacks as text, start and end. Its `speaker`, and these of its window, are attributes only."""

    language: str | None = None
    avg_logprob: float | None = None
    compression_ratio: float | None = None
    no_speech_prob: float | None = None
    temperature: float | None = None


@dataclass(frozen=True)
class Transcript:
    text: str
    duration: float
    """Seconds of audio that were decoded."""
    words: tuple[Word, ...] = ()
    """From a CTC model, and from Whisper on request."""
    segments: tuple[Segment, ...] | None = None
    """From Whisper, as is the language's code, and wherever speakers are known."""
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
            row["words"] = [word.to_row() for word in self.words]
        return row | {"warnings": list(self.warnings)}

    @staticmethod
    def from_row(row: Mapping[str, Any]) -> "Transcript":
        """From a line of `--format jsonl`, as any release wrote it. Keys such as `id` are passed over."""
        words, segments = (Word(**each) for each in row.get("words", ())), row.get("segments")
        segments = None if segments is None else tuple(Segment(**each) for each in segments)
        rest = row.get("language"), row.get("skipped", 0.0), tuple(row.get("warnings", ()))
        return Transcript(row["text"], row["duration"], tuple(words), segments, *rest)


def ends_a_sentence(word: str) -> bool:
    """Not "Dr.", an initial or "U.S."."""
    return bool(_ENDS_A_SENTENCE.search(word)) and not _ABBREVIATION.fullmatch(word)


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
