"""From a path through a chunk to timed words and sentences."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....data.text.spelling import Spelling
from ....execution.transducing import Path
from ....models.transducer.search import ADVANCE, FRAME, PROBABILITY, TOKEN
from ...transcript import Segment, Word, ends_a_sentence

Place = Callable[[int, int], tuple[float, float, int]]
"""From a first frame and the one after the last: their seconds in the clip, and a number for that stretch of speech."""


class _Written(NamedTuple):
    word: Word
    ids: list[int]
    stretch: int


class Writer:
    def __init__(self, spelling: Spelling, blank: int) -> None:
        self._spelling, self._blank = spelling, blank

    def __call__(self, path: Path, place: Place) -> tuple[list[Word], list[Segment]]:
        """A segment ends with a sentence, or before a long pause."""
        written, segments, first = list(self._words(path[path[:, TOKEN] != self._blank], place)), list[Segment](), 0
        for end, last in enumerate(written, 1):
            if end == len(written) or ends_a_sentence(last.word.word) or written[end].stretch != last.stretch:
                text = self._text([id for each in written[first:end] for id in each.ids])
                segments.append(Segment(text, written[first].word.start, last.word.end))
                first = end
        return [each.word for each in written], segments

    def _words(self, steps: Path, place: Place) -> Iterator[_Written]:
        ids, spelling = steps[:, TOKEN].astype(int).tolist(), self._spelling
        firsts = [index for index, id in enumerate(ids) if not index or id in spelling.starts]
        for first, end in zip(firsts, [*firsts[1:], len(ids)], strict=False):
            if text := self._text(ids[first:end]):
                # A full stop may come long after its word.
                spoken: Any = [each for each in range(first, end) if spelling.letters.get(ids[each])] or [first]
                rows = steps[spoken]
                last = int(rows[-1, FRAME] + max(rows[-1, ADVANCE], 1))
                following = int(steps[end, FRAME]) if end < len(ids) else last
                start, stop, stretch = place(int(rows[0, FRAME]), min(last, following))
                confidence = round(float(np.mean(rows[:, PROBABILITY])), 3)
                yield _Written(Word(text, round(start, 3), round(stop, 3), confidence), ids[first:end], stretch)

    def _text(self, ids: Sequence[int]) -> str:
        return " ".join(self._spelling.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True).split())
