"""An alignment as JSON lines, subtitles, Praat's TextGrid or NIST's CTM."""

from collections.abc import Iterator
from dataclasses import replace

from ...data.utterance import Utterance
from ...printable import printable
from ..jobs.formats import SUBTITLES, Kind, render
from ..transcript import Word
from .aligner import Alignment


def _render(format: str, clip: Utterance, name: str | None, alignment: Alignment) -> str:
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


ALIGNMENTS = Kind("alignments", ("jsonl", *SUBTITLES, "textgrid", "ctm"), _render)


def _shown(alignment: Alignment) -> Iterator[Word]:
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
