"""A request, and the two interfaces through which the engine serves it."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple, Protocol

from ...data.audio.waveforms import Waveform
from ...errors import UsageError
from ...execution.decoding import Counts


@dataclass(eq=False, slots=True)
class Chunk:
    """One piece of a request's audio, as the device takes it."""

    start: int
    """In samples of the request's audio."""
    samples: int
    inputs: Any
    """What its batcher needs: features for a row, or the task for a slot."""
    width: int = 0
    """The least that a row is padded to, so that a long clip's last window needs no shape of its own."""
    output: Any = None


class Stream(ABC):
    """A pipeline's state for one request. The engine calls its methods on host workers, one call at a time."""

    is_sequential = False
    """Whether a chunk must wait until the device has finished the one before it."""

    @abstractmethod
    def feed(self, samples: Waveform | None) -> Iterable[Chunk]:
        """The chunks that these samples complete. None ends the audio."""

    @abstractmethod
    def add(self, chunk: Chunk) -> None:
        """Takes each chunk back with its output, in order."""

    def delta(self) -> str:
        """The text that has been settled since the last call. Joined, the deltas begin the result's text."""
        return ""

    @abstractmethod
    def result(self, samples: int) -> Any:
        """Once all of so many `samples` are through."""


class Request:
    """One clip on its way. A host worker cuts its chunks and joins their outputs; the device's thread takes them."""

    def __init__(self, stream: Stream, audio: Iterator[Waveform] | None, batches: float) -> None:
        """Without `audio` it is fed. `batches` is about how many its chunks will fill."""
        self.stream, self.audio, self.batches = stream, audio, batches
        self.fed = deque[Waveform | None]()
        self.chunks, self._taken = deque[Chunk](), deque[Chunk]()
        """Those that wait for the device, and those that it has taken and the stream has yet to get back."""
        self.is_read, self.running, self._samples = False, 0, 0
        self.outcome: Any = None
        """The result, or the exception that ended it."""
        self.wake: Callable[[Request], object] = id
        """Has a host worker look at it."""
        self.on_delta: Callable[[str], object] | None = None
        self.on_outcome: Callable[[Any], object] = id
        self.added_at = time.perf_counter()
        self.queue_seconds: float | None = None
        """How long it waited for the device, once that has taken a chunk."""

    def take(self) -> Chunk:
        self._taken.append(chunk := self.chunks[0])  # Appended first, so that a worker never finds both empty.
        self.chunks.popleft()
        self.running += 1
        if self.queue_seconds is None:
            self.queue_seconds = time.perf_counter() - self.added_at
        self.wake(self)
        return chunk

    def complete(self, chunk: Chunk, output: Any) -> None:
        chunk.inputs, chunk.output, self.running = None, output, self.running - 1
        self.wake(self)

    def next_work(self, read_ahead: int) -> Callable[[], None] | None:
        """The next short piece of host work. It reads on while fewer than `read_ahead` chunks wait."""
        if self.outcome is not None:
            return None
        if self._taken and self._taken[0].output is not None:
            return self._join
        if self.is_read:
            return None if self.chunks or self._taken else lambda: self.end(self.stream.result(self._samples))
        return self._read if (self.audio or self.fed) and len(self.chunks) < read_ahead else None

    def end(self, outcome: Any) -> None:
        if self.outcome is None:
            # A traceback would keep the audio and the model alive until the collector runs.
            self.outcome = type(outcome)(str(outcome)) if isinstance(outcome, UsageError) else outcome
            self.on_outcome(self.outcome)

    def _read(self) -> None:
        samples = next(self.audio, None) if self.audio else self.fed.popleft()
        self.chunks.extend(self.stream.feed(samples))
        self._samples += 0 if samples is None else len(samples)
        self.is_read = samples is None

    def _join(self) -> None:
        self.stream.add(self._taken.popleft())
        if self.on_delta and (text := self.stream.delta()):
            self.on_delta(text)


class Offer(NamedTuple):
    """The first chunks of a request, which the next batch may take."""

    request: Request
    chunks: Sequence[Chunk]


@dataclass
class Usage:
    """The device's work since warm-up."""

    started: float = field(default_factory=time.perf_counter)
    real_samples: int = 0
    samples: int = 0
    shapes: set[tuple[int, int]] = field(default_factory=set)
    counts: Counts = field(default_factory=Counts)

    def count(self, rows: int, width: int, real_samples: int) -> None:
        self.real_samples += real_samples
        self.samples += rows * width
        self.shapes.add((rows, width))

    def add(self, other: "Usage") -> None:
        self.real_samples += other.real_samples
        self.samples += other.samples
        self.shapes |= other.shapes
        self.counts = Counts(*map(sum, zip(astuple(self.counts), astuple(other.counts), strict=True)))


class Batcher(Protocol):
    """Puts chunks through the device. It knows shapes, padding and the runner, and nothing of text or times."""

    lookahead: int
    """How many batches' worth of chunks it likes to choose from."""
    usage: Usage

    @property
    def is_busy(self) -> bool: ...

    @property
    def has_room(self) -> bool: ...

    def rows_for(self, samples: int) -> int:
        """How many chunks of this length fill a batch."""

    def step(self, offers: Sequence[Offer]) -> None:
        """One short stretch of work on the device, for the first offer before the others."""

    def drop(self, request: Request) -> None:
        """Stop its unfinished chunks."""
