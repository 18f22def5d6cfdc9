"""A request, and the interfaces through which the engine serves it."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from ...data.audio.waveforms import Waveform
from ...errors import UsageError
from ...execution.stepping import Counts


@dataclass(eq=False, slots=True)
class Chunk:
    """One piece of a request's audio, as the device takes it."""

    start: int
    """In samples of the request's audio."""
    samples: int
    inputs: Any
    """What its batcher needs. It may come from another process, so its arrays are NumPy's."""
    width: int = 0
    """The least that a row is padded to, so that a long clip's last window needs no shape of its own."""
    output: Any = None


class Stream(ABC):
    """A pipeline's state for one request. It lives on a host worker, which calls one method at a time."""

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


class Source(Protocol):
    """What a request is to work on. A worker gets it pickled, and so does the next if that one dies."""

    learned: Any
    """What reading has shown of the audio. The worker's copy gives it, and the original is given it."""

    @property
    def name(self) -> str: ...

    @property
    def seconds(self) -> float:
        """Of audio, or 0 if only reading will tell."""

    def open(self) -> tuple[Stream, Iterator[Waveform]]:
        """On the worker."""

    def new_task(self) -> Any:
        """Beside the device: what the batcher is to do with the chunks."""


class Request:
    """One clip on its way. A host worker cuts its chunks and joins their outputs; the device's thread takes them."""

    def __init__(self, source: Source, batches: float, is_sequential: bool = False) -> None:
        """`batches` is about how many its chunks will fill. If it `is_sequential`, each waits for the one before."""
        self.source, self.batches, self.is_sequential = source, batches, is_sequential
        self.is_urgent = False
        """Whether it goes before all that are not, because someone has just spoken it."""
        self.outcome: Any = None
        """The result, or the exception that ended it."""
        self.wake: Callable[[Request], object] = id
        """Has a host worker look at it."""
        self.on_delta: Callable[[str], object] | None = None
        self.on_outcome: Callable[[Any], object] = id
        self.added_at = time.perf_counter()
        self.queue_seconds: float | None = None
        """How long it waited for the device, once that has taken a chunk."""
        self.begin()

    def begin(self) -> None:
        self.chunks, self.taken = deque[Chunk](), deque[Chunk]()
        """Those that wait for the device, and those that it has taken and the stream has yet to get back."""
        self.task, self.is_read, self.running = self.source.new_task(), False, set[Chunk]()
        self.offer: Offer | None = None
        """The scheduler's note, which stands until the next chunk is taken."""
        self.is_lost = False
        """Whether its stream has died with a worker, so that it must begin again."""

    def take(self) -> Chunk:
        self.taken.append(chunk := self.chunks[0])  # Appended first, so that a worker never finds both empty.
        self.chunks.popleft()
        self.running.add(chunk)
        self.offer = None
        if self.queue_seconds is None:
            self.queue_seconds = time.perf_counter() - self.added_at
        if not self.is_read:
            self.wake(self)
        elif not self.chunks:
            self.batches = 0
        return chunk

    def complete(self, chunk: Chunk, output: Any) -> None:
        if chunk in self.running:  # Else it has begun again since.
            chunk.inputs, chunk.output = None, output
            self.running.remove(chunk)
            self.wake(self)

    def end(self, outcome: Any) -> None:
        if self.outcome is None:
            # A traceback would keep the audio and the model alive until the collector runs.
            self.outcome = type(outcome)(str(outcome)) if isinstance(outcome, UsageError) else outcome
            self.on_outcome(self.outcome)
            self.wake(self)


Rows = list[tuple[Request, Chunk]]


class Offer(NamedTuple):
    """The first chunks of a request, which the next batch may take."""

    request: Request
    chunks: Sequence[Chunk]
    batches: float


@dataclass
class Usage:
    """The device's work since warm-up."""

    started: float = field(default_factory=time.perf_counter)
    waited: float = 0.0
    """Seconds in which it had nothing to do, because the host had not prepared it."""
    real_samples: int = 0
    samples: int = 0
    shapes: set[tuple[int, int]] = field(default_factory=set)
    counts: Counts = field(default_factory=Counts)

    def count(self, rows: int, width: int, real_samples: int) -> None:
        self.real_samples += real_samples
        self.samples += rows * width
        self.shapes.add((rows, width))

    def add(self, other: "Usage") -> None:
        self.waited = max(self.waited, other.waited)
        self.real_samples += other.real_samples
        self.samples += other.samples
        self.shapes |= other.shapes
        for name, count in vars(other.counts).items():
            vars(self.counts)[name] += count


class Batcher(Protocol):
    """Puts chunks through the device. It knows shapes, padding and the runner, and nothing of text or times."""

    lookahead: int
    """How many batches' worth of chunks it likes to choose from."""
    order: Literal["input", "turns", "ready"]
    """Offline: whether long requests come one after the other, take turns, or are served as their audio is ready.

    The last two let several workers read them. The last is only for results that depend on no neighbour.
    """
    has_free_rows: bool
    """Whether a batch takes as long with more chunks in it. If not, urgent ones get the device to themselves."""
    usage: Usage

    @property
    def is_busy(self) -> bool: ...

    @property
    def has_room(self) -> bool: ...

    def rows_for(self, samples: int) -> int:
        """How many chunks of this length fill a batch."""

    def step(self, offers: Sequence[Offer]) -> None:
        """One short stretch of work on the device, for the first offer before the others."""

    def drain(self) -> None:
        """Wait for what the device has been given."""

    def drop(self, request: Request) -> None:
        """Stop its unfinished chunks."""
