"""The best path through the frames, when its words count too."""

import heapq
import math
from typing import Any

import numpy as np

from ..stitching import Frames
from .scorer import Scorer, State

BEAM_SIZE = 32
TOKEN_MARGIN, BEAM_MARGIN = 9.0, 12.0
"""So far below a frame's best token, and below the best hypothesis, nothing is kept."""


class Beam:
    """Hypotheses in one state after one token have the same future, so only the better is kept.

    That makes a wide beam exact, and a long recording cannot fill it with variants of its beginning.
    """

    def __init__(self, scorer: Scorer, size: int) -> None:
        self._scorer, self._size, self._blank = scorer, size, scorer.spelling.blank
        self._beam: dict[tuple[State, int], tuple[float, Any]] = {(scorer.start, self._blank): (0.0, None)}
        """Each with its score and its path, which is the path before the last frame and that frame's token."""
        self._open: list[Frames] = []

    def add(self, frames: Frames) -> Frames:
        """Returns the frames that all hypotheses have come to agree on."""
        assert frames.choices is not None and frames.scores is not None
        counts = (frames.scores >= frames.scores[:, :1] - TOKEN_MARGIN).sum(1).tolist()
        for count, choices, scores in zip(counts, frames.choices, frames.scores, strict=True):
            self._advance(
                list(zip(choices[:count].tolist(), scores[:count].tolist(), strict=True)) or [(self._blank, 0)]
            )
        self._open.append(frames)
        paths = np.array([_tokens_of(path) for _, path in self._beam.values()], np.int32)
        agreed = int(np.append((paths == paths[0]).all(0), False).argmin())
        for (key, (score, _)), tokens in zip(list(self._beam.items()), paths[:, agreed:].tolist(), strict=True):
            self._beam[key] = score, _path_of(tokens)
        return self._settle(paths[0, :agreed])

    def finish(self) -> Frames:
        """The rest."""
        best = max(self._beam, key=lambda key: self._beam[key][0] + self._scorer.finish(key[0]))
        return self._settle(np.array(_tokens_of(self._beam[best][1]), np.int32))

    def _advance(self, choices: list[tuple[int, float]]) -> None:
        step, blank, best = self._scorer.step, self._blank, -math.inf
        found: dict[tuple[State, int], tuple[float, Any]] = {}
        for (state, last), (before, path) in self._beam.items():
            for token, acoustic in choices:
                after, gain = (state, 0.0) if token in (blank, last) else step(state, token)
                if (score := before + acoustic + gain) >= best - BEAM_MARGIN:
                    best = max(best, score)
                    if (rival := found.get((after, token))) is None or score > rival[0]:
                        found[after, token] = score, (path, token)
        kept = heapq.nlargest(self._size, found.items(), key=lambda item: item[1][0])
        self._beam = {key: value for key, value in kept if value[0] >= best - BEAM_MARGIN}

    def _settle(self, ids: Any) -> Frames:
        frames = Frames.joined(self._open)
        self._open = [frames.cut(len(ids))]
        return Frames(ids, np.exp(frames.cut(0, len(ids)).scores_of(ids[:, None])[:, 0]))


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
