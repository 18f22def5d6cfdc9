"""Calls on several workers. One that dies is replaced, and only the call that it was in is blamed."""

import os
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from selectors import EVENT_READ, DefaultSelector
from typing import Any, NamedTuple, TypeVar

from ..errors import UsageError, first_line
from .parcels import Inherited, Parcel
from .process import Process

CAN_FORK = sys.platform == "linux"
"""Windows has no fork, and the system libraries of macOS do not survive one."""
Item = TypeVar("Item")


class WorkerError(Exception):
    """The worker died. Its `str` follows "it", as in "it hung"."""


class BystanderError(WorkerError):
    """It died in another call."""


class Call(NamedTuple):
    work: tuple[Any, ...]
    """A function and its arguments."""
    done: Callable[[Any], object]
    """Gets the result or the exception, in any thread. It must not wait."""
    shares: bool = False
    """Whether the result's arrays may stay in shared memory, because they are soon dropped."""
    audio_seconds: float | None = 0.0
    """None for work that may take any time."""


class Pool(ABC):
    def __init__(self, size: int) -> None:
        self.size, self._lock, self._loads = size, threading.Lock(), [0] * max(size, 1)

    @abstractmethod
    def send(self, worker: int, call: Call) -> None:
        """From any thread."""

    @abstractmethod
    def close(self) -> None:
        """Calls that are not finished get an InterruptedError."""

    def submit(self, *work: Any, shares: bool = False, audio_seconds: float | None = 0.0) -> Future[Any]:
        """To the worker that has the fewest of these."""
        future = Future[Any]()
        self._submit(Call(work, id, shares, audio_seconds), future)
        return future

    def in_order(
        self, submit: Callable[[Item], Future[Any]], items: Iterable[Item], count: int | None = None
    ) -> Iterator[tuple[Item, Any]]:
        """Each item and its future, while so many are under way behind it: by default two per worker."""
        started = ((item, submit(item)) for item in items)
        ahead = deque(islice(started, 2 * self.size if count is None else count))
        for pair in started:
            ahead.append(pair)
            yield ahead.popleft()
        while ahead:
            yield ahead.popleft()

    def _submit(self, call: Call, future: Future[Any]) -> None:
        with self._lock:
            self._loads[worker := self._loads.index(min(self._loads))] += 1

        def done(result: Any) -> None:
            with self._lock:
                self._loads[worker] -= 1
            if isinstance(result, BystanderError):
                self._submit(call, future)
            else:
                (future.set_exception if isinstance(result, Exception) else future.set_result)(result)

        self.send(worker, call._replace(done=done))


class Threads(Pool):
    """In this process. With none, the sender does the work at once."""

    def __init__(self, size: int, initializer: Callable[[], object] | None = None) -> None:
        super().__init__(size)
        self._threads, self._is_closed = ThreadPoolExecutor(size, "host", initializer) if size else None, False

    def send(self, worker: int, call: Call) -> None:
        if self._threads is None:
            return _carry_out(call)
        with self._lock:
            if not self._is_closed:
                self._threads.submit(lambda: call.done(_closed()) if self._is_closed else _carry_out(call))
                return
        call.done(_closed())

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._threads:
            self._threads.shutdown()


def _closed() -> Exception:
    return InterruptedError("The workers have been stopped")


def _carry_out(call: Call) -> None:
    try:
        result = call.work[0](*call.work[1:])
    except Exception as error:
        call.done(error)  # Here, as a variable would make a cycle with its traceback.
    else:
        call.done(result)


class _Place:
    """Of one worker, and of those that replace it."""

    def __init__(self) -> None:
        self.process: Process | None = None
        self.unsent, self.sent, self.answered = deque[Call](), deque[Call](), 0


class Processes(Pool):
    """One thread forks them, and does all the pickling and sending. So no sender ever waits."""

    def __init__(self, size: int, inherited: Iterable[object], initializer: Callable[[], object] = int) -> None:
        """The `inherited` objects are passed by name, as they were at the fork."""
        super().__init__(size)
        self._start = Inherited(inherited), initializer
        self._places, self._selector, self._bell = [_Place() for _ in range(size)], DefaultSelector(), os.pipe()
        self._selector.register(self._bell[0], EVENT_READ)
        self._has_rung = self._is_closed = False
        self._thread = threading.Thread(target=self._link, args=[started := Future[None]()], name="link", daemon=True)
        try:
            self._thread.start()
            started.result()  # The caller holds no library's lock while it waits, so the workers inherit none.
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        return [process.pid for place in self._places if (process := place.process)]

    def send(self, worker: int, call: Call) -> None:
        with self._lock:
            if is_open := not self._is_closed:
                self._places[worker].unsent.append(call)
        if not is_open:
            call.done(_closed())
        elif not self._has_rung:
            self._ring()

    def close(self) -> None:
        self._ring(closes=True)
        if self._thread.is_alive() and self._thread is not threading.current_thread() and not sys.is_finalizing():
            self._thread.join()

    def _ring(self, closes: bool = False) -> None:
        with self._lock:
            if not self._is_closed:
                self._has_rung, self._is_closed = True, closes
                os.write(self._bell[1], b".")

    def _link(self, started: Future[None]) -> None:
        # The workers keep this mask. What a Ctrl-C, or a SIGTERM to the whole job, means is for the parent to decide.
        signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGINT, signal.SIGTERM})
        try:
            try:
                for place in self._places:
                    self._fork(place)
                started.set_result(None)
            except Exception as error:
                started.set_exception(error)
            while not self._is_closed:
                self._take_replies()
                self._has_rung = False
                for place in self._places:
                    self._send_all(place)
        finally:
            with self._lock:
                places, self._places, self._is_closed = self._places, [], True
                self._selector.close()
                for end in self._bell:
                    os.close(end)
            for process in (place.process for place in places if place.process):
                process.kill()
            for place in places:
                if place.process:
                    place.process.end()
                for call in (*place.sent, *place.unsent):
                    call.done(_closed())

    def _fork(self, place: _Place) -> Process:
        try:
            place.process, place.answered = Process(*self._start), 0
        except OSError as error:
            raise UsageError(f"Cannot start a worker ({first_line(error)}). Lower --workers, or give 0.") from error
        self._selector.register(place.process.connection, EVENT_READ, place)
        return place.process

    def _send_all(self, place: _Place) -> None:
        parcels = []
        while place.unsent:
            call = place.unsent.popleft()
            try:
                parcel = (place.process or self._fork(place)).arguments.pack(call.work, True)
            except Exception as error:
                call.done(error)
                continue
            place.sent.append(call._replace(work=()))
            parcels.append((parcel, call.shares, call.audio_seconds))
        if parcels and place.process:
            with suppress(OSError):  # It has died, as reading will show.
                place.process.connection.send(parcels)

    def _take_replies(self) -> None:
        for key, _ in self._selector.select():
            if (place := key.data) is None:
                os.read(self._bell[0], 4096)
                continue
            try:
                replies = place.process.connection.recv()
            except (EOFError, OSError):
                self._bury(place, place.process)
                continue
            place.answered += len(replies)
            for parcel in replies:
                place.sent.popleft().done(_unpacked(place.process, parcel))

    def _bury(self, place: _Place, process: Process) -> None:
        self._selector.unregister(process.connection)
        how, calls, place.sent, place.process = process.end(), place.sent, deque(), None
        for index, call in enumerate(calls):
            call.done((WorkerError if index == max(process.begun - 1 - place.answered, 0) else BystanderError)(how))


def _unpacked(process: Process, parcel: Parcel) -> Any:
    try:
        return process.results.unpack(parcel)
    except Exception as error:
        return error
