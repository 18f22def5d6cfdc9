"""A transcript as cues, and those as SRT or WebVTT."""

import html
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import regex

from ..data.text.spelling import UNSPACED
from ..inference.transcript import Segment, Transcript, Word, as_written
from ..printable import printable

# The usual broadcast limits.
_LINE_CHARACTERS, _MAX_CUE_SECONDS, _MIN_CUE_SECONDS = 42, 7.0, 1.0
_PAUSE_SECONDS = 1.0
_WORD = regex.compile(rf"\s*(?:{UNSPACED}[\p{{M}}\p{{P}}]*|(?:(?!{UNSPACED})\S)+)")
# SRT has no escapes, so what players take for markup becomes a look-alike.
_SRT_SAFE = str.maketrans("<>{}", "\u2039\u203a\uff5b\uff5d")


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def subtitles(transcript: Transcript, format: str, shift: float) -> str:
    """`shift` is where the clip starts in its recording."""
    blocks = ["WEBVTT\n"] if format == "vtt" else []
    for number, cue in enumerate(cues(transcript), 1):
        times = f"{_clock(shift + cue.start)} --> {_clock(shift + cue.end)}"
        text = "\n".join(map(printable, cue.lines))
        if format == "srt":
            blocks.append(f"{number}\n{times.replace('.', ',')}\n{text.translate(_SRT_SAFE)}\n")
        else:
            blocks.append(f"{times}\n{html.escape(text, quote=False)}\n")
    return "\n".join(blocks)


def cues(transcript: Transcript) -> list[Cue]:
    """At most two lines and 7 s each, broken at pauses, and shown for a second where there is room."""
    runs = [as_written(transcript)] if transcript.words else map(_spread, transcript.segments or ())
    groups = [group for words in runs for group in _grouped(words)]
    limits = [group[0].start for group in groups[1:]] + [transcript.duration]
    return [
        Cue(group[0].start, max(group[-1].end, min(group[0].start + _MIN_CUE_SECONDS, limit)), _lines(group))
        for group, limit in zip(groups, limits, strict=False)
    ]


def _grouped(words: Sequence[Word]) -> list[Sequence[Word]]:
    groups, first = [], 0
    while first < len(words):
        end = first + 1
        while end < len(words) and not _is_pause(words, end) and _fits(words[first : end + 1]):
            end += 1
        if end < len(words) and not _is_pause(words, end):  # It is full: end it at the best break in its second half.
            end = max(range(end, (first + end) // 2, -1), key=lambda index: _strength_of_break(words, index))
        groups.append(words[first:end])
        first = end
    return groups


def _spread(segment: Segment) -> list[Word]:
    """Words at the times that their letters suggest. Good enough to divide a long segment into cues."""
    pace = (segment.end - segment.start) / max(len(segment.text), 1)
    return [
        Word(
            match[0],
            segment.start + pace * (match.end() - len(match[0].lstrip())),
            segment.start + pace * match.end(),
            1.0,
        )
        for match in _WORD.finditer(segment.text)
    ]


def _is_pause(words: Sequence[Word], index: int) -> bool:
    return words[index].start - words[index - 1].end >= _PAUSE_SECONDS


def _strength_of_break(words: Sequence[Word], index: int) -> float:
    ending = words[index - 1].word[-1:]
    return words[index].start - words[index - 1].end + (ending in ".?!\u3002") + 0.3 * (ending in ",;:\u3001")


def _fits(words: Sequence[Word]) -> bool:
    return words[-1].end - words[0].start <= _MAX_CUE_SECONDS and len(_lines(words)) <= 2


def _lines(words: Sequence[Word]) -> list[str]:
    """Two lines are made about equally long."""
    text = " ".join("".join(word.word for word in words).split())
    widths = range(min(len(text) // 2, _LINE_CHARACTERS), _LINE_CHARACTERS) if len(text) > _LINE_CHARACTERS else ()
    options = (textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=" " not in text) for width in widths)
    balanced = next(
        (lines for lines in options if len(lines) == 2 and len(max(lines, key=len)) <= _LINE_CHARACTERS), None
    )
    return balanced or textwrap.wrap(text, _LINE_CHARACTERS, break_on_hyphens=False)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
