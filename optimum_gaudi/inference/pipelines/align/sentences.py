"""An aligned recording as clips to train on."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from ...transcript import Word, as_written, ends_a_sentence
from .aligner import Alignment

_SHORTEST, _LONGEST, _MARGIN = 1.0, 15.0, 0.2
_LEAST_CONFIDENCE, _DOUBTFUL_WORD = 0.7, 0.2


class Piece(NamedTuple):
    text: str
    start: float | None
    end: float | None
    confidence: float
    problem: str | None = None
    """Why it is left out."""
    speaker: str | None = None


def pieces_of(alignment: Alignment) -> Iterator[Piece]:
    """All of the text in order, and then the speech that has none."""
    words, other = as_written(alignment), alignment.untranscribed
    edges = sorted([*(time for word in words if word.start is not None for time in word[1:3]), *np.ravel(other)])
    for run in _runs(words, alignment):
        timed = [index for index in run if words[index].start is not None]
        if not timed:
            yield Piece(_text(words, run), None, None, 0.0, "not spoken")
            continue
        firsts = [run[0], *(part[0] for part in list(_short_enough(words, timed))[1:]), run[-1] + 1]
        for part in (range(first, end) for first, end in pairwise(firsts)):
            said = [words[index] for index in part if words[index].start is not None]
            start, end, confidences = said[0].start, said[-1].end, [word.confidence for word in said]
            before, after = bisect_right(edges, start) - 2, bisect_left(edges, end) + 1
            start = max(start - _MARGIN, (edges[before] + start) / 2 if before >= 0 else 0)
            end = min(end + _MARGIN, (edges[after] + end) / 2 if after < len(edges) else alignment.duration)
            confidence, problem = round(float(np.mean(confidences)), 3), None
            if not alignment.unspelled.isdisjoint(part):
                problem = "with characters that the vocabulary lacks"
            elif not alignment.abbreviated.isdisjoint(part):
                problem = "with a word that is said otherwise than it is written"
            elif confidence < _LEAST_CONFIDENCE or min(confidences) < _DOUBTFUL_WORD:
                problem = "of low confidence"
            yield Piece(
                _text(words, part), round(float(start), 3), round(float(end), 3), confidence, problem, said[0].speaker
            )
    for start, end in other:
        yield Piece("", round(start, 3), round(end, 3), 0.0, "without a transcript")


def _runs(words: Sequence[Word], alignment: Alignment) -> Iterator[list[int]]:
    """Sentences, which also end where words were not spoken or speech has no words. A scrap joins the next."""
    others, numbers, number, before = [start for start, _ in alignment.untranscribed], [], 0, None
    began, has_ended, was_spoken = 0.0, False, None
    for index, word in enumerate(words):
        is_spoken = word.start is not None
        if not is_spoken and (index in alignment.unspelled or not any(map(str.isalnum, word.word))):
            pass  # It stays with the word before.
        elif not is_spoken:
            number, was_spoken = number + (was_spoken is True), False
        else:
            is_apart = before is not None and bisect_left(others, before.start) != bisect_left(others, word.start)
            is_whole = before is not None and has_ended and before.end - began >= _SHORTEST
            if was_spoken is not True or is_apart or is_whole or (before and before.speaker != word.speaker):
                number, began = number + (was_spoken is not None), word.start
            before, was_spoken, has_ended = word, True, False
        has_ended |= ends_a_sentence(word.word)
        numbers.append(number)
    return (list(run) for _, run in groupby(range(len(words)), numbers.__getitem__))


def _short_enough(words: Sequence[Word], timed: list[int]) -> Iterator[list[int]]:
    """What is too long ends at the longest pause within the limit."""
    first = 0
    while words[timed[-1]].end - (began := words[timed[first]].start) > _LONGEST and first < len(timed) - 1:
        end = bisect_right(timed, began + _LONGEST, lo=first + 1, key=lambda index: words[index].end)

        def merit(cut: int, began: float = began) -> tuple[bool, float, int]:
            before, after = words[timed[cut - 1]], words[timed[cut]]
            is_no_scrap = min(before.end - began, words[timed[-1]].end - after.start) >= _SHORTEST
            return is_no_scrap, round(after.start - before.end, 2), cut

        yield timed[first : (first := max(range(first + 1, end + 1), key=merit))]
    yield timed[first:]


def _text(words: Sequence[Word], indices: Sequence[int]) -> str:
    return "".join(words[index].word for index in indices).strip()
