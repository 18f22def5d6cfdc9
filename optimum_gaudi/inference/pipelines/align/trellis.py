"""The best path of known words through frames. It may pass over words, and over speech."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....data.text.spelling import Spelling
from ..ctc.stitching import Frames

# Costs, in nats below each frame's best token. Passing over both words and speech costs more than a wrong letter.
_WORST_FRAME, _PAUSE_IN_A_WORD, _SPACE_IN_A_WORD = 10.0, 0.05, 2.0
_UNTRANSCRIBED, _UNTRANSCRIBED_FRAME = 20.0, 1.5
_UNSPOKEN, _UNSPOKEN_TOKEN, _IN_A_SENTENCE = 30.0, 3.5, 12.0
_SKIP = 4


class Placed(NamedTuple):
    """In frames."""

    start: int
    end: int
    confidence: float


class Gap(NamedTuple):
    is_open: bool
    """Whether other speech is expected in it."""
    is_a_stop: bool
    """Whether a sentence ends there. Words that were not spoken are most often whole sentences."""


class Path(NamedTuple):
    words: list[Placed | None]
    other_speech: NDArray[Any]
    """The frames in which something is said that is none of them."""


class Trellis:
    """Before each word and after the last stand two states, for other speech and for a pause.

    A word's tokens follow, with a blank between each two. So a state is entered from at most three states back.
    """

    def __init__(self, words: Sequence[Sequence[int]], between: Sequence[Gap], spelling: Spelling) -> None:
        """`between` includes the outer gaps."""
        is_open, is_a_stop = zip(*between, strict=True)
        self._spelling, self._tokens = spelling, sorted({token for word in words for token in word})
        column = {token: index for index, token in enumerate(self._tokens)}
        other, pause, inner = range(len(column), len(column) + 3)
        never, states, gaps = np.inf, list[tuple[Any, ...]](), []
        for index, word in enumerate([*words, ()]):
            gaps.append(len(states))
            states += [(other, 0, 0 if is_open[index] else _UNTRANSCRIBED, never, never), (pause, 0, 0, 0, never)]
            for place, token in enumerate(word):
                if place:
                    states.append((inner, 0, 0, never, never))
                    states.append((column[token], 0, 0, never if token == word[place - 1] else 0, never))
                else:
                    states.append((column[token], 0, 0, 0, never if index and token == words[index - 1][-1] else 0))
        self._columns, self._costs = np.array([each[0] for each in states]), np.array([each[1:] for each in states]).T
        self._gaps, self._first_cost = np.array(gaps), 0 if is_open[0] else _UNTRANSCRIBED
        self._tolls = _UNSPOKEN_TOKEN * np.cumsum([0, *map(len, words)])
        self._breaks = np.where(is_a_stop, 0, _IN_A_SENTENCE)

    def best_path(self, frames: Frames) -> Path:
        states, gaps = self._states_along(self._emissions(frames)), self._gaps
        columns = self._columns[states]
        spoken = np.flatnonzero(columns < len(self._tokens))
        tokens = np.array(self._tokens, np.int32)[columns[spoken]]
        chances = np.exp(Frames(*(each[spoken] for each in frames)).scores_of(tokens[:, None])[:, 0])  # type: ignore[index]
        words: list[Placed | None] = []
        for first, end in zip(*(np.searchsorted(states[spoken], each) for each in (gaps[:-1], gaps[1:])), strict=True):
            if first == end:
                words.append(None)
                continue
            peaks = np.maximum.reduceat(
                chances[first:end], np.flatnonzero(np.diff(states[spoken[first:end]], prepend=-1))
            )
            words.append(Placed(int(spoken[first]), int(spoken[end - 1]) + 1, float(peaks.mean())))
        is_silent = np.isin(frames.ids, [self._spelling.blank, *self._spelling.spaces])
        return Path(words, np.flatnonzero((columns == len(self._tokens)) & ~is_silent))

    def _emissions(self, frames: Frames) -> NDArray[Any]:
        assert frames.scores is not None
        ids = np.array([[*self._tokens, self._spelling.blank, *self._spelling.spaces]])
        scores = np.fmax(frames.scores_of(ids) - frames.scores[:, :1], -_WORST_FRAME)
        blank, space = scores[:, len(self._tokens)], scores[:, len(self._tokens) :].max(1)
        inner = np.maximum(blank, space - _SPACE_IN_A_WORD) - _PAUSE_IN_A_WORD
        # A hair below a pause, so that silence alone is no other speech.
        other = np.maximum(space, -_UNTRANSCRIBED_FRAME) - 1e-4
        return np.column_stack([scores[:, : len(self._tokens)], other, space, inner])

    def _states_along(self, emissions: NDArray[Any]) -> NDArray[Any]:
        gaps, count = self._gaps, len(self._columns)
        moves, origins = np.zeros((len(emissions), count), np.int8), np.zeros((len(emissions), len(gaps)), np.int32)
        padded, numbers = np.full(3 + count, -np.inf), np.arange(len(gaps))
        scores, options = padded[3:], np.full((_SKIP + 1, count), -np.inf)
        scores[:2] = -self._first_cost, 0
        sources = np.lib.stride_tricks.sliding_window_view(padded, count)[::-1]
        for move, origin, emission in zip(moves, origins, emissions, strict=True):
            np.subtract(sources, self._costs, out=options[:_SKIP])
            waiting = scores[gaps + 1] + self._tolls - self._breaks
            best = np.maximum.accumulate(waiting)
            origin[1:] = np.maximum.accumulate(np.where(waiting == best, numbers, 0))[:-1]
            options[_SKIP, gaps[1:]] = best[:-1] - self._tolls[1:] - self._breaks[1:] - _UNSPOKEN
            move[:] = options.argmax(0)
            scores[:] = options.max(0) + emission[self._columns]
        ends = np.arange(max(count - 3, 0), count)
        state, states = int(ends[scores[ends].argmax()]), np.zeros(len(emissions), np.int64)
        for frame in reversed(range(len(emissions))):
            states[frame], back = state, int(moves[frame, state])
            state = int(gaps[origins[frame, np.searchsorted(gaps, state)]]) + 1 if back == _SKIP else state - back
        return states
