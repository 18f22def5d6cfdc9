"""A result as text, a JSON line, subtitles, Praat's TextGrid or NIST's CTM."""

import json
from collections.abc import Callable, Mapping
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from ..data.utterance import Utterance
from ..inference.options import CueOptions
from ..inference.pipelines.vectors import Labels
from ..inference.transcript import Transcript, Word, join_segments
from ..printable import printable
from .subtitles import subtitles

SUBTITLES = ("srt", "vtt")


class Kind(NamedTuple):
    """A kind of result, and the formats that it has."""

    name: str
    formats: tuple[str, ...]
    render: Callable[..., str]
    """From the format, the clip, its name among others, its result, and for subtitles their `limits`."""


def as_line(row: Mapping[str, Any]) -> str:
    return printable(json.dumps(row, ensure_ascii=False)) + "\n"


def json_line(clip: Utterance, name: str | None, fields: Mapping[str, Any]) -> str:
    part = {key: value for key in ("offset", "channel") if (value := getattr(clip, key)) is not None}
    return as_line({"id": name or clip.id, "audio": str(clip.audio), **part, **fields})


def render(
    format: str, clip: Utterance, name: str | None, transcript: Transcript, limits: CueOptions | None = None
) -> str:
    """One clip's whole output. A line of text starts with `name` if there is one."""
    if format == "jsonl":
        return json_line(clip, name, transcript.to_row())
    if format == "txt":
        turns = groupby(transcript.segments or (), lambda segment: segment.speaker)
        texts = [f"{who}: {join_segments(each.text for each in turn)}" for who, turn in turns if who]
        lines = [printable(" ".join(text.splitlines())) for text in texts or [transcript.text]]
        return ("\n".join(lines) if name is None else f"{printable(name)}\t{' '.join(lines)}") + "\n"
    return subtitles(transcript, format, clip.offset or 0, limits)


def _render_labels(format: str, clip: Utterance, name: str | None, labels: Labels) -> str:
    """As text, the name and each label and score are separated by tabs."""
    if format == "jsonl":
        scores = [{"label": label, "score": score} for label, score in labels.scores.items()]
        row = {"duration": labels.duration, "label": scores[0]["label"], "labels": scores, "warnings": labels.warnings}
        return json_line(clip, name, row)
    cells = [f"{' '.join(label.split())}\t{score:.4f}" for label, score in labels.scores.items()]
    return printable("\t".join(cells if name is None else [name, *cells])) + "\n"


def _render_alignment(
    format: str, clip: Utterance, name: str | None, alignment: Transcript, limits: CueOptions | None = None
) -> str:
    """CTM names the clip, so it counts from the clip's start. A TextGrid and subtitles count from the recording's."""
    if format == "jsonl" or format in SUBTITLES:
        return render(format, clip, name, alignment, limits)
    words = [word for word in alignment.words if word.start is not None]
    if format == "textgrid":
        return _textgrid(words, clip.offset or 0, alignment.duration)
    head = f"{'_'.join((name or clip.id).split())} {1 + (clip.channel or 0)}"
    return "".join(
        printable(f"{head} {w.start:.3f} {w.end - w.start:.3f} {w.word} {w.confidence:.3f}") + "\n" for w in words
    )


TRANSCRIPTS = Kind("transcripts", ("jsonl", "txt", *SUBTITLES), render)
LABELS = Kind("labels", ("jsonl", "txt"), _render_labels)
ALIGNMENTS = Kind("alignments", ("jsonl", *SUBTITLES, "textgrid", "ctm"), _render_alignment)


def _textgrid(words: list[Word], offset: float, duration: float) -> str:
    """A tier of words, and one of speakers where those are known."""
    start, end = round(offset, 3), round(offset + duration, 3)
    tiers = {"words": [word.word for word in words], "speakers": [word.speaker or "" for word in words]}
    tiers = {name: texts for name, texts in tiers.items() if name == "words" or any(texts)}
    edges = [start, *(min(round(offset + time, 3), end) for word in words for time in word[1:3]), end]
    extent = [f"xmin = {start}", f"xmax = {end}"]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *extent, "tiers? <exists>"]
    lines += [f"size = {len(tiers)}", "item []:"]
    for position, (name, texts) in enumerate(tiers.items(), 1):
        labels = ["", *(each for text in texts for each in (printable(text).replace('"', '""'), ""))]
        intervals = [(*span, text) for span, text in zip(pairwise(edges), labels, strict=True) if span[0] < span[1]]
        tier = ['class = "IntervalTier"', f'name = "{name}"', *extent, f"intervals: size = {len(intervals)}"]
        for number, (first, last, text) in enumerate(intervals, 1):
            tier += [f"intervals [{number}]:", f"    xmin = {first}", f"    xmax = {last}", f'    text = "{text}"']
        lines += [f"    item [{position}]:", *(f"        {line}" for line in tier)]
    return "\n".join([*lines, ""])
