"""The likeliest text of the frames, when its words count too, and that text's best path."""

import heapq
import math
from typing import Any

import numpy as np

from ..stitching import Frames
from .scorer import Scorer, State

TOKEN_MARGIN, BEAM_MARGIN = 9.0, 12.0
"""So far below a frame's best token, and below the best hypothesis, nothing is kept."""
_THINNING_FRAMES = 16
Key = tuple[int, State, int]
"""A hash of the text so far, the scorer's state, and the last frame's token."""
Paths = tuple[float, float, Any]
"""The score of all of them, that of the best, and the best: the path before the last frame and that frame's token."""


class Beam:
    def __init__(self, scorer: Scorer, size: int) -> None:
        self._scorer, self._size, self._blank = scorer, size, scorer.spelling.blank
        self._beam: dict[Key, Paths] = {(0, scorer.start, self._blank): (0.0, 0.0, None)}
        self._open: list[Frames] = []
        self._frames = 0

    def add(self, frames: Frames) -> Frames:
        """Returns the frames that all hypotheses have come to agree on."""
        assert frames.choices is not None and frames.scores is not None
        counts = (frames.scores >= frames.scores[:, :1] - TOKEN_MARGIN).sum(1).tolist()
        for count, choices, scores in zip(counts, frames.choices, frames.scores, strict=True):
            self._advance(
                list(zip(choices[:count].tolist(), scores[:count].tolist(), strict=True)) or [(self._blank, 0)]
            )
            self._frames += 1
            if len(self._beam) > self._size or self._frames % _THINNING_FRAMES == 0:
                self._thin()
        self._open.append(frames)
        paths = np.array([_tokens_of(path) for *_, path in self._beam.values()], np.int32)
        agreed = int(np.append((paths == paths[0]).all(0), False).argmin())
        for (key, (total, best, _)), tokens in zip(list(self._beam.items()), paths[:, agreed:].tolist(), strict=True):
            self._beam[key] = total, best, _path_of(tokens)
        return self._settle(paths[0, :agreed])

    def finish(self) -> Frames:
        """The rest."""
        texts: dict[int, Paths] = {}
        for (text, state, _), (total, best, path) in self._beam.items():
            gain = self._scorer.finish(state)
            texts[text] = _joined((total + gain, best + gain, path), texts.get(text))
        return self._settle(np.array(_tokens_of(max(texts.values(), key=lambda paths: paths[0])[2]), np.int32))

    def _advance(self, choices: list[tuple[int, float]]) -> None:
        step, blank, least = self._scorer.step, self._blank, -math.inf
        found: dict[Key, Paths] = {}
        for (text, state, last), (total, best, path) in self._beam.items():
            for token, acoustic in choices:
                is_new = token != blank and token != last
                after, gain = step(state, token) if is_new else (state, 0.0)
                if (score := total + acoustic + gain) >= least:
                    least = max(least, score - BEAM_MARGIN)
                    key = self._extended(text, state, token) if is_new else text, after, token
                    found[key] = _joined((score, best + acoustic + gain, (path, token)), found.get(key))
        self._beam = {key: paths for key, paths in found.items() if paths[0] >= least}

    def _extended(self, text: int, state: State, token: int) -> int:
        """Letter by letter, so that it does not matter how subwords divide a word."""
        spelling = self._scorer.spelling
        for index, letter in enumerate(spelling.letters.get(token, "")):
            text = hash((text, letter, not index and (not state.word or token in spelling.starts)))
        return text

    def _thin(self) -> None:
        """Of the texts with one future only the best stays, or a long recording would fill the beam with its past."""
        ranked = sorted(self._beam.items(), key=lambda item: item[1][0])
        distinct = {key[1:]: (key, paths) for key, paths in ranked}
        self._beam = dict(heapq.nlargest(self._size, distinct.values(), key=lambda item: item[1][0]))

    def _settle(self, ids: Any) -> Frames:
        frames = Frames.joined(self._open)
        self._open = [frames.cut(len(ids))]
        return Frames(ids, np.exp(frames.cut(0, len(ids)).scores_of(ids[:, None])[:, 0]))


def _joined(one: Paths, other: Paths | None) -> Paths:
    if other is None:
        return one
    total = max(one[0], other[0]) + math.log1p(math.exp(-abs(one[0] - other[0])))
    _, best, path = one if one[1] > other[1] else other
    return total, best, path


def _tokens_of(path: Any) -> list[int]:
    tokens = []
    while path is not None:
        path, token = path
        tokens.append(token)
    return tokens[::-1]


def _path_of(tokens: list[int]) -> Any:
    path: Any = None
    for token in tokens:
        path = path, token
    return path
