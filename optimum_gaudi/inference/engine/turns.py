"""A request's work on a host worker, in short turns: reading and cutting its audio, and joining the outputs."""

import mmap
import time
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from .request import Chunk, Source

_TURN_SECONDS, _LATEST_CANCELLED = 0.02, 4096


class Progress(NamedTuple):
    chunks: list[Chunk]
    is_read: bool
    has_work: bool
    """Whether the turn ended before it had used all that it was given."""
    delta: str
    outcome: Any
    learned: Any


class _Reading:
    def __init__(self, source: Source, streams: bool) -> None:
        self._source, self._streams, (self._stream, self._audio) = source, streams, source.open()
        self.finished = deque[Chunk]()
        self._is_read, self._samples, self._unjoined = False, 0, 0

    def turn(self, room: int, may_end: bool) -> Progress:
        """It reads on until it has cut `room` chunks."""
        chunks, delta, deadline = list[Chunk](), "", time.perf_counter() + _TURN_SECONDS
        while time.perf_counter() < deadline:
            if self.finished:
                self._stream.add(self.finished.popleft())
                self._unjoined -= 1
                delta += self._stream.delta() if self._streams else ""
            elif len(chunks) < room and not self._is_read:
                samples = next(self._audio, None)
                chunks += self._stream.feed(samples)
                self._samples += 0 if samples is None else len(samples)
                self._is_read = samples is None
            else:
                break
        self._unjoined += len(chunks)
        outcome = self._stream.result(self._samples) if may_end and not self._unjoined else None
        return Progress(chunks, self._is_read, bool(self.finished), delta, outcome, self._source.learned)


class Readings(dict[int, _Reading]):
    """Those of one worker, by their request's number."""

    def __init__(self) -> None:
        super().__init__()
        self._cancelled = memoryview(mmap.mmap(-1, 8 * _LATEST_CANCELLED)).cast("q")

    def cancel(self, number: int) -> None:
        """In the engine's process. Workers share this memory, so a turn that waits for one is not begun."""
        self._cancelled[number % _LATEST_CANCELLED] = number

    def turn(self, number: int, start: Any, finished: Iterable[Chunk], room: int, ends: bool) -> Progress | None:
        """The first turn has a `start`: the arguments of a reading. None if the reading was an earlier worker's."""
        if self._cancelled[number % _LATEST_CANCELLED] == number:
            self.forget(number)
            return None
        if (reading := _Reading(*start) if start else self.pop(number, None)) is None:
            return None
        reading.finished += finished
        if (progress := reading.turn(room, ends)).outcome is None:
            self[number] = reading
        return progress

    def forget(self, number: int) -> None:
        self.pop(number, None)
