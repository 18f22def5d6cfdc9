"""Dividing a long recording where its text and the model's own clearly agree, so that each part is small."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np
from rapidfuzz.distance import Levenshtein

from ....data.text.spelling import Spelling
from ..ctc.stitching import Frames

# Frames times tokens. A part should stay under the first, and must stay under the second.
_SMALL, _LARGEST = 100_000, 30_000_000
_SURE_LETTERS = (20, 12, 8, 5)
Cut = tuple[int, int]
"""A frame, and the word that begins in it."""


def parts_of(frames: Frames, words: Sequence[Sequence[int]], spelling: Spelling) -> Iterator[tuple[Cut, Cut]]:
    offsets, ends = [0, *accumulate(map(len, words))], [(0, 0), (len(frames.ids), len(words))]

    def size(first: Cut, last: Cut) -> int:
        return (last[0] - first[0]) * (offsets[last[1]] - offsets[first[1]])

    def divide(first: Cut, last: Cut, anchors: list[tuple[Cut, int]], sure: Sequence[int]) -> Iterator[Cut]:
        """The cuts after `first`. Weaker anchors serve only where a part would be too large without."""
        if size(first, last) <= (_SMALL if sure == _SURE_LETTERS else _LARGEST):
            yield last
        elif not sure:  # Nothing agrees here, so no cut is better than another.
            middle = (first[0] + last[0]) // 2, (first[1] + last[1]) // 2
            yield from chain(divide(first, middle, [], ()), divide(middle, last, [], ()))
        else:
            cuts = [first]
            for cut in (cut for cut, letters in anchors if letters >= sure[0]):
                cuts += [cut] if size(cuts[-1], cut) > _SMALL else []
            for start, end in pairwise([*cuts, last]):
                inside = anchors[bisect_left(anchors, (start, np.inf)) : bisect_left(anchors, (end, 0))]
                yield from divide(start, end, inside, sure[1:])

    anchors = list(_anchors(frames, words, spelling)) if size(*ends) > _SMALL else []
    return pairwise([ends[0], *divide(ends[0], ends[1], anchors, _SURE_LETTERS)])


def _anchors(frames: Frames, words: Sequence[Sequence[int]], spelling: Spelling) -> Iterator[tuple[Cut, int]]:
    """Each start of a word inside a run of equal letters, with twice the letters that agree on its shorter side."""
    firsts = np.flatnonzero(np.diff(frames.ids, prepend=-1))
    firsts = firsts[~np.isin(frames.ids[firsts], [spelling.blank, *spelling.spaces])]
    pieces = [spelling.letters.get(id, "") for id in frames.ids[firsts].tolist()]
    frame_at = dict(zip(accumulate(map(len, pieces), initial=0), firsts.tolist(), strict=False))
    spelled = ["".join(spelling.letters[id] for id in word) for word in words]
    starts = list(accumulate(map(len, spelled), initial=0))
    said, decoded = "".join(spelled), "".join(pieces)
    for run in Levenshtein.opcodes(said, decoded, score_hint=len(said) // 20).as_matching_blocks():
        for word in range(bisect_left(starts, run.a + 1), bisect_left(starts, run.a + run.size)):
            if (frame := frame_at.get(run.b + (before := starts[word] - run.a))) is not None and spelled[word]:
                yield (frame, word), 2 * min(before, run.size - before)


def decoded_words(frames: Frames, spelling: Spelling) -> Iterator[tuple[int, int, int]]:
    """Of each word that the model writes by itself: its first frame, its end, and how many letters it has."""
    firsts = np.flatnonzero(np.diff(frames.ids, prepend=-1)).tolist()
    start = end = letters = 0
    for first, following in pairwise([*firsts, len(frames.ids)]):
        if (id := int(frames.ids[first])) in spelling.starts and letters:
            yield start, end, letters
            letters = 0
        if id != spelling.blank and id not in spelling.spaces:
            start, end, letters = start if letters else first, following, letters + len(spelling.letters.get(id, ""))
    if letters:
        yield start, end, letters
