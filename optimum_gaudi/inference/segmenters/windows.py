"""Audio as windows of one length."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...data.audio.waveforms import Waveform


class Window(NamedTuple):
    start: int
    samples: Waveform
    is_last: bool


class Windows:
    """Windows of `width` samples, `hop` apart. However the audio is divided into pieces, they are the same.

    With a `stride`, the last window reaches back to a multiple of it, so that it is no mere scrap.
    """

    def __init__(self, width: int, hop: int, stride: int | None = None) -> None:
        self._width, self._hop, self._stride, self._pieces = width, hop, stride, [np.zeros(0, np.float32)]
        self._first = self._next = self._end = 0

    def feed(self, samples: Waveform | None) -> Iterator[Window]:
        """None ends the audio. There is always a last window, be it empty."""
        if samples is not None:
            self._pieces.append(samples)
            self._end += len(samples)
        while self._end > self._next + self._width:
            yield Window(self._next, self._keep_from(self._next)[: self._width], False)
            self._next += self._hop
        if samples is None:
            start = max(-((self._width - self._end) // self._stride) * self._stride, 0) if self._stride else self._next
            yield Window(start, self._keep_from(start), True)

    def _keep_from(self, start: int) -> Waveform:
        buffer = np.concatenate(self._pieces) if len(self._pieces) > 1 else self._pieces[0]
        self._pieces, self._first = [buffer[start - self._first :]], start
        return self._pieces[0]
