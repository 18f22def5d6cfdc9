"""Text while someone speaks, from a model that needs whole clips. What has been told is never taken back.

Each draft covers the newest audio and a little of what has been told. Its last words may be cut off, so they wait.
"""

from collections.abc import Sequence
from itertools import accumulate

import regex
from rapidfuzz.distance import Levenshtein

from ..data.text.spelling import UNSPACED
from .transcript import Transcript, Word, as_written, join_segments

_CONTEXT_SECONDS, _LONGEST_SECONDS, _UNSURE_SECONDS = 2.5, 8.0, 0.5
# Where the words that were told end in a new text goes by their letters. A second counts as so many.
_LETTERS_PER_SECOND = 4
_WORD = regex.compile(rf"\s*(?:{UNSPACED}\p{{M}}*\p{{P}}*|(?:(?!{UNSPACED})\S)+)")


class Drafts:
    """Of one piece of audio. Times are seconds of the session."""

    def __init__(self, start: float, before: str = "") -> None:
        """`before` is the end of the text that it follows."""
        self._start, self._until, self._told, self._last = start, start, list[Word](), before

    def window(self, end: float) -> tuple[float, float]:
        """For the next draft, of audio that reaches to `end`. It begins between two words."""
        start = max(self._until - _CONTEXT_SECONDS, self._start)
        inside = next((word for word in self._told if word.start < start < word.end), None)
        start = max(inside.start - 0.05, self._start) if inside else start
        return start, min(end, start + _LONGEST_SECONDS)

    def tell(self, draft: Transcript, start: float, ends_in_a_pause: bool) -> str:
        """What is new and sure in the draft of a window."""
        end = start + draft.duration
        sure = end if ends_in_a_pause else end - _UNSURE_SECONDS
        words = self._untold(_words_of(draft, start), start, _LETTERS_PER_SECOND)
        text = self._note([word for word in words if word.end <= sure])
        self._until = max(self._until, end - _LONGEST_SECONDS / 2) if not text else self._until
        return text

    def rest(self, final: Transcript, start: float) -> str:
        """What the `final` transcript has after the words that were told."""
        return self._note(self._untold(_words_of(final, start), start, 1))

    def _untold(self, words: Sequence[Word], start: float, letters_per_second: float) -> Sequence[Word]:
        if not (told := [word for word in self._told if word.start + word.end > 2 * start]):
            return [word for word in words if not self._told or word.start + word.end > 2 * self._told[-1].end]
        known, heads = "".join(map(_letters, told)), accumulate(map(_letters, words), initial="")
        ends = [start, *(word.end for word in words)]
        costs = [
            Levenshtein.distance(known, head) + letters_per_second * abs(end - told[-1].end)
            for head, end in zip(heads, ends, strict=True)
        ]
        return words[costs.index(min(costs)) :]

    def _note(self, words: Sequence[Word]) -> str:
        if not words:
            return ""
        self._told += words
        self._until, before = max(self._until, words[-1].end), self._last
        self._last, new = words[-1].word.strip(), "".join(word.word for word in words)
        return join_segments([before, new])[len(before) :] if before else new.lstrip()


def _words_of(transcript: Transcript, start: float) -> list[Word]:
    """With the spaces before them. Without word times, the letters are spread evenly."""
    if transcript.words:
        return [x._replace(start=start + x.start, end=start + x.end) for x in as_written(transcript)]
    pace = transcript.duration / max(len(transcript.text), 1)
    return [Word(x[0], start + x.start() * pace, start + x.end() * pace, 1.0) for x in _WORD.finditer(transcript.text)]


def _letters(word: Word) -> str:
    return "".join(filter(str.isalnum, word.word.casefold())) + " "
