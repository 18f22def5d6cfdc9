"""A result as text, a JSON line, subtitles, Praat's TextGrid or NIST's CTM."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..data.utterance import Utterance
from ..inference.pipelines.vectors import Labels
from ..inference.transcript import Transcript, Word
from ..printable import printable
from .subtitles import subtitles

SUBTITLES = ("srt", "vtt")


class Kind(NamedTuple):
    """A kind of result, and the formats that it has."""

    name: str
    formats: tuple[str, ...]
    render: Callable[[str, Utterance, str | None, Any], str]
    """From the format, the clip, its name among others, and its result."""


def as_line(row: Mapping[str, Any]) -> str:
    return printable(json.dumps(row, ensure_ascii=False)) + "\n"


def json_line(clip: Utterance, name: str | None, fields: Mapping[str, Any]) -> str:
    part = {key: value for key in ("offset", "channel") if (value := getattr(clip, key)) is not None}
    return as_line({"id": name or clip.id, "audio": str(clip.audio), **part, **fields})


def render(format: str, clip: Utterance, name: str | None, transcript: Transcript) -> str:
    """One clip's whole output. A line of text starts with `name` if there is one."""
    if format == "jsonl":
        return json_line(clip, name, transcript.to_row())
    if format == "txt":
        text = " ".join(transcript.text.splitlines())
        return printable(text if name is None else f"{name}\t{text}") + "\n"
    return subtitles(transcript, format, clip.offset or 0)


def _render_labels(format: str, clip: Utterance, name: str | None, labels: Labels) -> str:
    """As text, the name and each label and score are separated by tabs."""
    if format == "jsonl":
        scores = [{"label": label, "score": score} for label, score in labels.scores.items()]
        row = {"duration": labels.duration, "label": scores[0]["label"], "labels": scores, "warnings": labels.warnings}
        return json_line(clip, name, row)
    cells = [f"{' '.join(label.split())}\t{score:.4f}" for label, score in labels.scores.items()]
    return printable("\t".join(cells if name is None else [name, *cells])) + "\n"


def _render_alignment(format: str, clip: Utterance, name: str | None, alignment: Transcript) -> str:
    """Only JSON lines count from the clip's start. The others are for the whole recording."""
    if format == "jsonl":
        return render(format, clip, name, alignment)
    if format in SUBTITLES:
        return render(format, clip, name, replace(alignment, words=tuple(_shown(alignment))))
    shift = clip.offset or 0
    timed = [word for word in alignment.words if word.start is not None]
    words = [word._replace(start=round(shift + word.start, 3), end=round(shift + word.end, 3)) for word in timed]
    if format == "textgrid":
        return _textgrid(words, shift, round(shift + alignment.duration, 3))
    head = f"{'_'.join((name or clip.id).split())} {1 + (clip.channel or 0)}"
    return "".join(
        printable(f"{head} {w.start:.3f} {w.end - w.start:.3f} {w.word} {w.confidence:.3f}") + "\n" for w in words
    )


TRANSCRIPTS = Kind("transcripts", ("jsonl", "txt", *SUBTITLES), render)
LABELS = Kind("labels", ("jsonl", "txt"), _render_labels)
ALIGNMENTS = Kind("alignments", ("jsonl", *SUBTITLES, "textgrid", "ctm"), _render_alignment)


def _shown(alignment: Transcript) -> Iterator[Word]:
    """Words that were never said are not. Marks and numerals without a time stay with the word before, or after."""
    before, waiting = None, list[Word]()
    for word in alignment.words:
        if word.start is not None:
            yield from (each._replace(start=word.start, end=word.start) for each in waiting)
            yield (before := word)
            waiting = []
        elif any(map(str.isalpha, word.word)):
            before, waiting = None, []
        elif before:
            yield word._replace(start=before.end, end=before.end)
        else:
            waiting.append(word)


def _textgrid(words: list[Word], start: float, end: float) -> str:
    intervals, reached = [], start
    for word in [*words, Word("", end, end, 0)]:
        intervals += [(reached, word.start, ""), (word.start, word.end, printable(word.word).replace('"', '""'))]
        reached = word.end
    intervals = [each for each in intervals if each[0] < each[1]]
    extent = [f"xmin = {start}", f"xmax = {end}"]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *extent, "tiers? <exists>", "size = 1"]
    tier = ['class = "IntervalTier"', 'name = "words"', *extent, f"intervals: size = {len(intervals)}"]
    for number, (first, last, text) in enumerate(intervals, 1):
        tier += [f"intervals [{number}]:", f"    xmin = {first}", f"    xmax = {last}", f'    text = "{text}"']
    return "\n".join([*lines, "item []:", "    item [1]:", *(f"        {line}" for line in tier), ""])
