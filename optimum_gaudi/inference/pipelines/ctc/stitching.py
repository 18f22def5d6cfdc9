"""The frames of overlapping windows as one sequence again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Frames(NamedTuple):
    ids: NDArray[Any]
    """The likeliest token of each frame."""
    probabilities: NDArray[Any]
    choices: NDArray[Any] | None = None
    """`[frames, some]`: the likeliest tokens in order, where more than the first is wanted."""
    scores: NDArray[Any] | None = None
    """Their log probabilities."""

    @classmethod
    def joined(cls, parts: Sequence["Frames"]) -> "Frames":
        columns: Any = (None if each[0] is None else np.concatenate(each) for each in zip(*parts, strict=True))
        return cls(*columns)

    def cut(self, first: int, end: int | None = None) -> "Frames":
        columns: Any = (None if each is None else each[first:end] for each in self)
        return Frames(*columns)

    def scores_of(self, ids: NDArray[Any]) -> NDArray[Any]:
        """For `ids` `[frames or 1, N]`. One that is not among a frame's choices is impossible."""
        assert self.choices is not None and self.scores is not None
        found = np.full((len(self.ids), ids.shape[1]), -np.inf, np.float32)
        for choices, scores in zip(self.choices.T, self.scores.T, strict=True):
            np.copyto(found, scores[:, None], where=choices[:, None] == ids)
        return found


class Stitcher:
    """Gives one frame per frame of the whole clip."""

    def __init__(self, blank: int) -> None:
        self.settled: list[Frames] = []
        """What no later window can change."""
        self._blank, self._pending_from = blank, 0
        self._pending: Frames | None = None

    def add(self, first: int, frames: Frames) -> None:
        """The next window's, which start at the frame `first`."""
        if (pending := self._pending) is not None:
            start = self._pending_from
            low, high = max(first, start), min(start + len(pending.ids), first + len(frames.ids))
            overlap = pending.ids[low - start : high - start], frames.ids[low - first : high - first]
            seam = low + _best_seam(*overlap, self._blank)
            self.settled.append(pending.cut(0, seam - start))
            frames, first = frames.cut(seam - first), seam
        self._pending, self._pending_from = frames, first

    def close(self) -> None:
        """After the last window."""
        self.settled += [] if self._pending is None else [self._pending]
        self._pending = None

    def whole(self) -> Frames:
        self.close()
        return Frames.joined(self.settled)


def _best_seam(earlier: NDArray[Any], later: NDArray[Any], blank: int) -> int:
    """Near the middle of an overlap, where both windows have blanks. Elsewhere a letter could double or vanish."""
    if len(earlier) == 0:
        return 0
    unrest = (earlier != later) + 0.25 * (earlier != blank) + 0.25 * (later != blank)
    nearby = np.convolve(unrest, [1, 2, 4, 4, 2, 1])[2 : 2 + len(unrest)]
    off_centre = np.abs(np.linspace(-1, 1, len(unrest)))
    return int(np.argmin(nearby + 8 * off_centre**2))
