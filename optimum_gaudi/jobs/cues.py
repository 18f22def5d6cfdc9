"""Dividing timed words into subtitles. Breaks are chosen over a speaker's whole turn, at the least total cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import NamedTuple

import regex

from ..data.text.spelling import UNSPACED
from ..inference.options import CueOptions
from ..inference.transcript import Segment, Transcript, Word, as_written, ends_a_sentence
from ..printable import printable

# Characters a second: a cue stays for the first where it can, and is too quick to read beyond the second.
_EASY_PACE, _FASTEST_PACE, _SHORTEST_SECONDS = 17, 20, 1.0
_LONG_PAUSE_SECONDS = 1.0
# No cue spans a pause this long. In a text without punctuation, a shorter one may well end a sentence.
_NEVER_SPANNED, _NEVER_SPANNED_UNPUNCTUATED = 2.5, 1.5
# Costs. A break inside running speech costs the first, and one at a sentence's end nothing.
_BREAK, _CLAUSE, _DANGLING, _ORPHAN, _INNER_SENTENCE, _CUE = 8.0, 2.0, 9.0, 30.0, 4.0, 1.0
_GUESSED = 4.0
_PIECE = regex.compile(rf"\s*(?:[\p{{Ps}}\p{{Pi}}]*{UNSPACED}[\p{{M}}\p{{P}}]*|(?:(?!{UNSPACED})\S)+)")
_ENDS_A_CLAUSE = regex.compile(r"[,;:\u3001\uff0c\u060c\u2013\u2014\u2026][\p{Pe}\p{Pf}\"']*$")
# Words that belong with the next one, in English, German, Spanish and French.
_LEANING = frozenset(
    "a an the my our your their its of to in on at by for from with into as and or but that who which if when "  # noqa: SIM905
    "this these those i we he she they "
    "der die das ein eine und von zu mit el la los las un una de y en que con le les une et du des".split()
)


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]
    speaker: str | None = None


def cues(transcript: Transcript, limits: CueOptions | None = None, names_speakers: bool = False) -> list[Cue]:
    """In the order of their starts. Only the cues of different speakers overlap.

    With `names_speakers`, the text begins with the speaker's name wherever that changes.
    """
    limits, found = limits or CueOptions(), list[Cue]()
    turns = [list(turn) for _, turn in groupby(_in_order(_words_of(transcript)), lambda word: word.speaker)]
    reached = -math.inf
    for turn, following in zip(turns, [*turns[1:], None], strict=False):
        name = " ".join(printable(turn[0].speaker or "").split())[: limits.max_line_width // 2 - 2] * names_speakers
        after = following[0].start if following else transcript.duration
        # Where turns overlap, their cues may alternate, so each is named.
        is_overlapped = turn[0].start < reached or (following is not None and after < turn[-1].end)
        found += _Turn(turn, limits, f"{name}: " * bool(name), is_overlapped, after).cues()
        reached = max(reached, turn[-1].end)
    return list(_held(sorted(found, key=lambda cue: cue.start), limits, transcript.duration))


def _words_of(transcript: Transcript) -> Iterator[Word]:
    """With the spaces before them. A segment's words get times by their letters; confidence 0 marks a guessed end."""
    words = as_written(replace(transcript, words=tuple(_spoken(transcript.words))))
    spans = [Segment(x.word, x.start, x.end, speaker=x.speaker) for x in words]
    for span in spans or (each._replace(text=f" {each.text}") for each in transcript.segments or ()):
        pace = (span.end - span.start) / max(len(text := span.text.strip()), 1)
        for match in _PIECE.finditer(text):
            is_spaced = (match[0] if match.start() else span.text)[0].isspace()
            start, end = span.start + pace * (match.end() - len(match[0].lstrip())), span.start + pace * match.end()
            yield Word(
                " " * is_spaced + printable(match[0].strip()),
                start,
                end,
                float(match.end() == len(text)),
                speaker=span.speaker,
            )


def _spoken(words: Sequence[Word]) -> Iterator[Word]:
    """`align` gives no time to words that were never said. Marks and numerals stay with the word before, or after."""
    before, waiting = None, list[Word]()
    for word in words:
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


def _in_order(words: Iterator[Word]) -> Iterator[Word]:
    """No word begins before its speaker's last one has ended."""
    reached: dict[str | None, float] = {}
    for word in words:
        start = max(word.start, reached.get(word.speaker, 0.0))
        reached[word.speaker] = max(word.end, start)
        yield word._replace(start=start, end=reached[word.speaker])


class _Turn:
    def __init__(self, words: Sequence[Word], limits: CueOptions, label: str, labels_all: bool, after: float) -> None:
        """`after` is when the next turn begins."""
        self._limits, self._label, self._labels_all = limits, label, labels_all
        self._words = words = [part for word in words for part in _cut(word, limits.max_line_width - len(label))]
        self._nexts = [*(word.start for word in words[1:]), max(after, words[-1].end)]
        self._stops = [ends_a_sentence(word.word) for word in words]
        self._never_spanned = _NEVER_SPANNED if any(self._stops) else _NEVER_SPANNED_UNPUNCTUATED
        self._breaks = [*map(self._break_after, range(len(words) - 1)), 0.0]

    def cues(self) -> list[Cue]:
        totals, firsts = [0.0] + [math.inf] * len(self._words), [0] * (len(self._words) + 1)
        for first in range(len(self._words)):
            for end, cost in self._choices(first):
                if totals[first] + cost < totals[end]:
                    totals[end], firsts[end] = totals[first] + cost, first
        found, end = [], len(self._words)
        while end:
            one, last = self._words[first := firsts[end]], self._words[end - 1]
            found.append(Cue(one.start, last.end, self._lines(first, end), one.speaker))
            end = first
        return found[::-1]

    def _break_after(self, index: int) -> float:
        word, following = self._words[index : index + 2]
        if self._stops[index]:
            return 0.0
        calm = min((following.start - word.end) / _LONG_PAUSE_SECONDS, 1)
        if _ENDS_A_CLAUSE.search(word.word):
            return _CLAUSE * (1 - calm / 2)
        is_name = word.word.istitle() and following.word.istitle()
        dangles = word.word.strip().lower() in _LEANING or word.word.endswith(".") or is_name
        opens = following.word.strip().lower() in _LEANING
        return (
            _BREAK * (1 - 0.8 * math.sqrt(calm)) * (0.6 if opens else 1)
            + _DANGLING * dangles
            + _GUESSED * (1 - word.confidence)
        )

    def _choices(self, first: int) -> Iterator[tuple[int, float]]:
        """Each end that a cue from the word `first` can have, with its cost."""
        words, limits, start = self._words, self._limits, self._words[first].start
        lines, inner, size = 1, 0.0, len(self._prefix(first)) - words[first].word.startswith(" ")
        width, has_stop, begins = size, False, first == 0 or self._stops[first - 1]
        for last in range(first, len(words)):
            size, width = size + len(text := words[last].word), width + len(text)
            if width > limits.max_line_width:
                lines, width = lines + 1, len(text.lstrip())
            if last > first:
                pause = words[last].start - words[last - 1].end
                is_long = words[last].end - start > limits.max_cue_seconds or pause >= self._never_spanned
                if is_long or lines > limits.max_line_count:
                    return
                inner += 6 * pause**2 if pause >= _LONG_PAUSE_SECONDS else 3 * pause**2
                has_stop |= self._stops[last - 1]
            is_whole = begins and (self._stops[last] or last == len(words) - 1)
            seconds = max(min(self._nexts[last] - start, limits.max_cue_seconds), 0.1)
            haste = 2 * max(size / seconds - _FASTEST_PACE, 0) + 6 * max(_SHORTEST_SECONDS - seconds, 0)
            form = _ORPHAN * (last - first < 2 and not is_whole) + _INNER_SENTENCE * has_stop * (1 if is_whole else 2.5)
            yield last + 1, _CUE + self._breaks[last] + inner + min(haste, _ORPHAN / 2) + form

    def _lines(self, first: int, end: int) -> list[str]:
        """As few as hold the text, about equally long, and broken where a cue would be."""

        def text_of(start: int, stop: int) -> str:
            return self._prefix(start) * (start == first) + "".join(x.word for x in self._words[start:stop]).strip()

        @cache
        def best(start: int) -> tuple[int, float, list[str]]:
            options = []
            for stop in range(start + 1, end + 1):
                if len(line := text_of(start, stop)) > self._limits.max_line_width:
                    break
                count, cost, rest = best(stop) if stop < end else (0, 0.0, [])
                cost += 40 * (len(line) / self._limits.max_line_width) ** 2 + self._breaks[stop - 1] * (stop < end)
                options.append((count + 1, cost, [line, *rest]))
            return min(options)

        for start in reversed(range(first, end)):  # From the end, so that the calls never nest deeply.
            lines = best(start)[2]
        return lines

    def _prefix(self, first: int) -> str:
        return self._label if first == 0 or self._labels_all else ""


def _cut(word: Word, width: int) -> Iterator[Word]:
    """A word that fits no line, in parts that do."""
    pace = (word.end - word.start) / len(text := word.word.lstrip())
    for first in range(0, len(text), width):
        part = word.word[: -len(text)] * (first == 0) + text[first : first + width]
        yield word._replace(
            word=part, start=word.start + pace * first, end=word.start + pace * min(first + width, len(text))
        )


def _held(found: Sequence[Cue], limits: CueOptions, duration: float) -> Iterator[Cue]:
    """A cue that would be too quick to read stays on into the silence after it. Times become whole milliseconds."""
    reached: dict[str | None, int] = {}
    latest, longest = 0, int(1000 * limits.max_cue_seconds)
    for cue, following in zip(found, [*(each.start for each in found[1:]), duration], strict=False):
        latest = max(round(1000 * cue.start), reached.get(cue.speaker, 0), latest)
        wanted = latest + 1000 * max(len(" ".join(cue.lines)) / _EASY_PACE, _SHORTEST_SECONDS)
        end = round(max(1000 * cue.end, min(wanted, 1000 * following)))
        reached[cue.speaker] = min(max(end, latest + 1), latest + longest)
        is_rounded_up = latest + 1 < 1000 * duration and 0 < reached[cue.speaker] / 1000 - duration < 1e-3
        yield cue._replace(start=latest / 1000, end=duration if is_rounded_up else reached[cue.speaker] / 1000)
