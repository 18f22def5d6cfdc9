"""Long audio as overlapping windows, and their frames as one sequence again."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...data.audio.waveforms import Waveform


class Window(NamedTuple):
    start: int
    samples: Waveform


class Frames(NamedTuple):
    ids: NDArray[Any]
    """The likeliest token of each frame."""
    probabilities: NDArray[Any]

    def cut(self, first: int, end: int | None = None) -> "Frames":
        return Frames(self.ids[first:end], self.probabilities[first:end])


def slide(blocks: Iterable[Waveform], width: int, hop: int, stride: int) -> Iterator[Window]:
    """Windows of `width` samples, `hop` apart, holding two of them in memory at most.

    Each starts on a multiple of the frame `stride`. The last reaches back, so that it is no mere scrap.
    """
    held, held_from, start = np.zeros(0, np.float32), 0, 0
    for block in blocks:
        held = np.concatenate([held, block])
        while held_from + len(held) > start + width:
            held, held_from = held[start - held_from :], start
            yield Window(start, held[:width])
            start += hop
    start = max(-(-(held_from + len(held) - width) // stride) * stride, 0)
    yield Window(start, held[start - held_from :])


def stitch(windows: Iterable[tuple[int, Frames]], blank: int) -> Frames:
    """One frame per frame of the whole clip, from each window's first frame index and frames."""
    kept, pending, pending_from = [], None, 0
    for first, frames in windows:
        if pending is not None:
            low, high = max(first, pending_from), min(pending_from + len(pending.ids), first + len(frames.ids))
            seam = low + _best_seam(
                pending.ids[low - pending_from : high - pending_from], frames.ids[low - first : high - first], blank
            )
            kept.append(pending.cut(0, seam - pending_from))
            frames, first = frames.cut(seam - first), seam
        pending, pending_from = frames, first
    assert pending is not None
    return Frames(*map(np.concatenate, zip(*kept, pending, strict=True)))


def _best_seam(earlier: NDArray[Any], later: NDArray[Any], blank: int) -> int:
    """Near the middle of an overlap, where both windows hear nothing. Elsewhere a letter could double or vanish."""
    if len(earlier) == 0:
        return 0
    unrest = (earlier != later) + 0.25 * (earlier != blank) + 0.25 * (later != blank)
    nearby = np.convolve(unrest, [1, 2, 4, 4, 2, 1])[2 : 2 + len(unrest)]
    off_centre = np.abs(np.linspace(-1, 1, len(unrest)))
    return int(np.argmin(nearby + 8 * off_centre**2))
