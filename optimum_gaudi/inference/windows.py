"""Long audio as overlapping windows."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..data.audio.waveforms import Waveform


class Window(NamedTuple):
    start: int
    samples: Waveform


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
