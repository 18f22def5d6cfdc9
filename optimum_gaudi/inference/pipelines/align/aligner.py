"""Times for the words of a transcript, as they are written."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby, pairwise
from typing import Any, cast

import numpy as np
import regex

from ....data.audio.decoders import AudioError
from ....data.text.spelling import UNSPACED, Spelling
from ....errors import some_of
from ...speakers import with_speakers
from ...transcript import Transcript, Word, ends_a_sentence
from ..ctc.decoding import Emissions
from .anchors import decoded_words, parts_of
from .trellis import Gap, Placed, Trellis

_WORD = regex.compile(
    rf"[\p{{Ps}}\p{{Pi}}]*{UNSPACED}[\p{{M}}\p{{P}}--\p{{Ps}}\p{{Pi}}]*|(?:(?!{UNSPACED})\S)+", regex.V1
)
# A token fires inside its sound, so a word reaches so far into the pauses beside it.
_MARGIN_SECONDS = 0.06
_BREAK_SECONDS = 1.0
_LEAST_MEAN_CONFIDENCE = 0.25
Span = tuple[float, float]


@dataclass(frozen=True)
class Alignment(Transcript):
    """A word that was not found has None for its times."""

    unspelled: frozenset[int] = frozenset()
    """The words with characters that the vocabulary lacks."""
    abbreviated: frozenset[int] = frozenset()
    """The words that are said at more length than they are written, such as "Dr."."""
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
        ends = [index for index, word in enumerate(written) if ends_a_sentence(word)]
        speakers = [speaker for speaker, text in clip.script for _ in _WORD.findall(text)]
        ends += [index for index, (one, other) in enumerate(pairwise(speakers)) if one != other]
        stops = {0, len(spelled), *np.searchsorted(spelled, ends, "right").tolist()}
        gaps = [Gap(gap in expected, gap in stops) for gap in range(len(spelled) + 1)]
        found, other = self._search(emissions, [tokens[index] for index in spelled], gaps)
        found, other, longer = self._widened(emissions, [tokens[index] for index in spelled], found, other)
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
        marked = frozenset(gap_of), frozenset(spelled[index] for index in longer)
        result = Alignment(clip.text, emissions.duration, words, None, None, 0.0, (), *marked, untranscribed)
        return cast(Alignment, with_speakers(result, speakers)) if len(speakers) == len(words) > 0 else result

    def checked(self, clip: Any, emissions: Emissions) -> Alignment:
        """Refuses the text of another recording, and warns of words that were not found."""
        result = self(clip, emissions)
        words = [word for word in result.words if any(map(str.isalpha, word.word))]
        if words and sum(word.confidence for word in words) < _LEAST_MEAN_CONFIDENCE * len(words):
            found = sum(word.confidence >= 0.5 for word in words)
            raise AudioError(
                f"Only {found} of the {len(words)} words of its transcript were found in {clip.audio}. "
                "Check that the text is this recording's, and the model of its language."
            )
        runs = [[x.word for x in run] for is_lost, run in groupby(words, lambda x: x.start is None) if is_lost]
        quoted = [f'"{" ".join(run[:8])}{" ..." * (len(run) > 8)}"' for run in runs]
        warning = f"{sum(map(len, runs))} words were not found in {clip.audio}, and have no time: {some_of(quoted)}."
        return replace(result, warnings=(warning,) * bool(runs))

    def _widened(
        self, emissions: Emissions, words: list[list[int]], found: list[Any], other: list[int]
    ) -> tuple[list[Any], list[int], list[int]]:
        """An abbreviation's letters are found inside the longer word that is said. It gets all of that word.

        Returns the places, the speech that is left without a text, and which words were widened.
        """
        said = list(decoded_words(emissions.frames, self._spelling))
        starts, ends, longer, taken = [x[0] for x in said], [x[1] for x in said], [], set[int]()
        timed = [index for index, place in enumerate(found) if place]
        for before, index, after in zip([None, *timed], timed, [*timed[1:], None], strict=False):
            place, letters = found[index], len("".join(self._spelling.words(words[index])))
            touched = said[bisect_right(ends, place.start) : bisect_left(starts, place.end)]
            if sum(count for *_, count in touched) < max(2 * letters, letters + 3):
                continue
            start, end = min(touched[0][0], place.start), max(touched[-1][1], place.end)
            if (before is None or found[before].end <= start) and (after is None or end <= found[after].start):
                found[index] = Placed(start, end, place.confidence)
                taken.update(range(start, end))
                longer.append(index)
        return found, [frame for frame in other if frame not in taken], longer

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
        """Words such as numerals share the speech in their gap, divided at its longest pauses. Returns what is left."""
        low, high = np.searchsorted(other, [start, end]).tolist()
        if low == high:
            return other
        runs = self._runs(other[low:high])
        run = [frame for each in (runs[-len(indices) :] if is_first else runs[: len(indices)]) for frame in each]
        cuts = np.sort(np.argsort(-np.diff(run), kind="stable")[: len(indices) - 1]) + 1
        for index, frames in zip(indices, np.split(np.array(run), cuts), strict=False):
            placed[index] = Placed(int(frames[0]), int(frames[-1]) + 1, 0.0)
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
            yield Word(word, start, end, round(place.confidence, 3) if place else 0.0)
