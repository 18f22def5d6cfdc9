"""Times for the words of a transcript, as they are written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import regex

from ....data.text.spelling import UNSPACED, Spelling
from ...transcript import ENDS_A_SENTENCE, Transcript, Word
from ..ctc.decoding import Emissions
from .anchors import parts_of
from .trellis import Gap, Placed, Trellis

_WORD = regex.compile(
    rf"[\p{{Ps}}\p{{Pi}}]*{UNSPACED}[\p{{M}}\p{{P}}--\p{{Ps}}\p{{Pi}}]*|(?:(?!{UNSPACED})\S)+", regex.V1
)
# A token fires inside its sound, so a word reaches so far into the pauses beside it.
_MARGIN_SECONDS = 0.06
_BREAK_SECONDS = 1.0
Span = tuple[float, float]


@dataclass(frozen=True)
class Alignment(Transcript):
    """A word that was not found has None for its times."""

    unspelled: frozenset[int] = frozenset()
    """The words with characters that the vocabulary lacks."""
    untranscribed: Sequence[Span] = ()


class Aligner:
    def __init__(self, spelling: Spelling, frame_seconds: float) -> None:
        self._spelling, self._frame_seconds = spelling, frame_seconds

    def __call__(self, clip: Any, emissions: Emissions) -> Alignment:
        written, spell = _WORD.findall(clip.text), cache(lambda word: self._spelling.tokens(word, clip.language))
        tokens, lacking = [spell(word)[0] for word in written], [spell(word)[1] for word in written]
        spelled = [index for index, ids in enumerate(tokens) if self._spelling.words(ids)]
        # A gap's number is that of the spelled words before it.
        gap_of = {index: int(np.searchsorted(spelled, index)) for index in np.flatnonzero(lacking).tolist()}
        expected = {0, len(spelled), *gap_of.values(), *(gap + 1 for index, gap in gap_of.items() if tokens[index])}
        ends = [index for index, word in enumerate(written) if ENDS_A_SENTENCE.search(word)]
        stops = {0, len(spelled), *np.searchsorted(spelled, ends, "right").tolist()}
        gaps = [Gap(gap in expected, gap in stops) for gap in range(len(spelled) + 1)]
        found, other = self._search(emissions, [tokens[index] for index in spelled], gaps)
        placed: list[Placed | None] = [None] * len(written)
        for index, place in zip(spelled, found, strict=True):
            share = len(tokens[index]) / (len(tokens[index]) + lacking[index])
            placed[index] = place and place._replace(confidence=place.confidence * share)
        edges = [Placed(0, 0, 0), *found, Placed(len(emissions.frames.ids), 0, 0)]
        for gap, indices in groupby((index for index in gap_of if not tokens[index]), gap_of.__getitem__):
            if (before := edges[gap]) and (after := edges[gap + 1]):
                other = self._share_out(other, before.end, after.start, list(indices), placed, gap == 0)
        words = tuple(self._timed(written, placed, emissions.duration))
        untranscribed = [
            (run[0] * self._frame_seconds, (run[-1] + 1) * self._frame_seconds) for run in self._runs(other)
        ]
        return Alignment(clip.text, emissions.duration, words, unspelled=frozenset(gap_of), untranscribed=untranscribed)

    def _search(self, emissions: Emissions, words: list[list[int]], gaps: list[Gap]) -> tuple[list[Any], list[int]]:
        found, other = list[Any](), list[int]()
        for (start, first), (end, last) in parts_of(emissions.frames, words, self._spelling):
            trellis = Trellis(words[first:last], gaps[first : last + 1], self._spelling)
            path = trellis.best_path(emissions.frames.cut(start, end))
            found += (each and Placed(start + each.start, start + each.end, each.confidence) for each in path.words)
            other += (start + path.other_speech).tolist()
        return found, other

    def _share_out(
        self, other: list[int], start: int, end: int, indices: list[int], placed: list[Any], is_first: bool
    ) -> list[int]:
        """Words such as numerals get the speech in their gap, with no confidence. Returns the speech that is left."""
        low, high = np.searchsorted(other, [start, end]).tolist()
        if low == high:
            return other
        run = self._runs(other[low:high])[-1 if is_first else 0]
        bounds = np.linspace(run[0], run[-1] + 1, len(indices) + 1).round().astype(int).tolist()
        for index, (first, last) in zip(indices, pairwise(bounds), strict=True):
            placed[index] = Placed(first, last, 0.0) if first < last else None
        low = high - len(run) if is_first else low
        del other[low : low + len(run)]
        return other

    def _runs(self, frames: list[int]) -> list[list[int]]:
        breaks = np.flatnonzero(np.diff(frames) * self._frame_seconds > _BREAK_SECONDS) + 1
        return [run.tolist() for run in np.split(np.array(frames), breaks) if len(run)]

    def _timed(self, written: Sequence[str], placed: Sequence[Placed | None], duration: float) -> Iterator[Word]:
        edges = np.minimum(
            np.array([each[:2] for each in placed if each]).reshape(-1, 2) * self._frame_seconds, duration
        )
        limits = np.concatenate([[0], (edges[:-1, 1] + edges[1:, 0]) / 2, [duration]])
        starts = np.maximum(edges[:, 0] - _MARGIN_SECONDS, limits[: len(edges)])
        ends = np.minimum(edges[:, 1] + _MARGIN_SECONDS, limits[1:])
        times = zip(starts.round(3).tolist(), ends.round(3).tolist(), strict=True)
        for word, place in zip(written, placed, strict=True):
            start, end = next(times) if place else (None, None)
            yield Word(word, start, end, round(place.confidence, 3) if place else 0.0)  # type: ignore[arg-type]
