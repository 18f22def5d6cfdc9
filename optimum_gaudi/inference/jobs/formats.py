"""A result as text, a JSON line or subtitles."""

import html
import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import regex

from ...data.utterance import Utterance
from ...printable import printable
from ..transcript import UNSPACED, Segment, Transcript, Word

SUBTITLES = ("srt", "vtt")

# The usual broadcast limits.
_LINE_CHARACTERS, _MAX_CUE_SECONDS, _MIN_CUE_SECONDS = 42, 7.0, 1.0
_PAUSE_SECONDS = 1.0
_WORD = regex.compile(rf"\s*(?:{UNSPACED}[\p{{M}}\p{{P}}]*|(?:(?!{UNSPACED})\S)+)")
# SRT has no escapes, so what players take for markup becomes a look-alike.
_SRT_SAFE = str.maketrans("<>{}", "\u2039\u203a\uff5b\uff5d")


Render = Callable[[str, Utterance, str | None, Any], Any]
"""A clip's text or bytes, from the format, the clip, its name among others, and its result."""


class Kind(NamedTuple):
    """Of result."""

    name: str
    formats: tuple[str, ...]
    render: Render


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def render(format: str, clip: Utterance, name: str | None, transcript: Transcript) -> str:
    """One clip's whole output. A line of text starts with `name` if there is one."""
    if format == "jsonl":
        row: dict[str, Any] = {"text": transcript.text}
        if transcript.segments is not None:
            row |= {"language": transcript.language, "skipped": transcript.skipped}
            row["segments"] = [segment.as_row() for segment in transcript.segments]
        if transcript.words or not transcript.segments:
            row["words"] = [word._asdict() for word in transcript.words]
        return json_line(clip, name, transcript.duration, row)
    if format == "txt":
        text = " ".join(transcript.text.splitlines())
        return printable(text if name is None else f"{name}\t{text}") + "\n"
    blocks, shift = ["WEBVTT\n"] if format == "vtt" else [], clip.offset or 0
    for number, cue in enumerate(cues(transcript), 1):
        times = f"{_clock(shift + cue.start)} --> {_clock(shift + cue.end)}"
        text = "\n".join(map(printable, cue.lines))
        if format == "srt":
            blocks.append(f"{number}\n{times.replace('.', ',')}\n{text.translate(_SRT_SAFE)}\n")
        else:
            blocks.append(f"{times}\n{html.escape(text, quote=False)}\n")
    return "\n".join(blocks)


def _render_labels(format: str, clip: Utterance, name: str | None, labels: Any) -> str:
    """As text, the name and each label and score are separated by tabs."""
    if format == "jsonl":
        scores = [{"label": label, "score": score} for label, score in labels.scores.items()]
        return json_line(clip, name, labels.duration, {"label": scores[0]["label"], "labels": scores})
    cells = [f"{' '.join(label.split())}\t{score:.4f}" for label, score in labels.scores.items()]
    return printable("\t".join(cells if name is None else [name, *cells])) + "\n"


TRANSCRIPTS = Kind("transcripts", ("jsonl", "txt", *SUBTITLES), render)
LABELS = Kind("labels", ("jsonl", "txt"), _render_labels)


def json_line(clip: Utterance, name: str | None, duration: float, fields: Mapping[str, Any]) -> str:
    row = {
        "id": name or clip.id,
        "audio": str(clip.audio),
        **({} if clip.offset is None else {"offset": clip.offset}),
        **({} if clip.channel is None else {"channel": clip.channel}),
        "duration": duration,
    }
    return printable(json.dumps({**row, **fields}, ensure_ascii=False)) + "\n"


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


def as_written(transcript: Transcript) -> list[Word]:
    """Each word with the space that the text has before it, if any."""
    words, position = [], 0
    for word in transcript.words:
        start = transcript.text.find(word.word, position, position + len(word.word) + _LINE_CHARACTERS)
        words.append(word._replace(word=f" {word.word}" if start != position else word.word))
        position = position if start < 0 else start + len(word.word)
    return words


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
