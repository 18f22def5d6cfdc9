"""Which host worker has a request, when it gets a turn, and what follows if the worker dies."""

import threading
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from ...data.hosts import killed_its_worker
from ...workers.pool import BystanderError, Call, Pool, WorkerError
from .request import Request
from .scheduler import Scheduler
from .turns import Progress, Readings


@dataclass(slots=True)
class _Seat:
    number: int
    worker: int = 0
    load: float = 0.0
    is_open: bool = False
    is_busy: bool = False
    has_work: bool = False
    deaths: int = 0
    told: int = 0
    """The characters of all deltas."""
    repeated: int = 0
    """Of those, the ones that a stream which began again has yet to come to."""


class Workers:
    """A request stays with one worker, and has one short turn at a time. So hours of silence hold up no other."""

    def __init__(self, scheduler: Scheduler, pool: Pool, readings: Readings) -> None:
        """The `pool` must have inherited the `readings`."""
        self._scheduler, self._pool, self._readings, self._lock = scheduler, pool, readings, threading.Lock()
        self._seats, self._numbers, self._loads = dict[Request, _Seat](), count(1), [0.0] * max(pool.size, 1)

    def add(self, request: Request) -> None:
        self._seats[request], request.wake = _Seat(next(self._numbers)), self.wake
        self.wake(request)

    def wake(self, request: Request) -> None:
        while order := self._next_call(request):
            self._pool.send(*order)
            if self._pool.size:  # Else the turn is over already.
                return

    def _next_call(self, request: Request) -> tuple[int, Call] | None:
        with self._lock:
            if (seat := self._seats.get(request)) is None:
                return None
            if seat.is_busy:
                if request.outcome is not None:
                    self._readings.cancel(seat.number)
                return None
            if request.outcome is not None:
                self._unload(self._seats.pop(request))
                return (seat.worker, Call((self._readings.forget, seat.number), id)) if seat.is_open else None
            if request.is_lost:
                return None
            finished, start = [], None
            while request.taken and request.taken[0].output is not None:
                finished.append(request.taken.popleft())
            room = 0 if request.is_read else self._scheduler.room_of(request)
            ends = request.is_read and not request.chunks and not request.taken
            if not (finished or ends or seat.has_work or room):
                return None
            if not seat.is_open:
                seat.worker, seat.load, seat.is_open = self._loads.index(min(self._loads)), request.batches, True
                self._loads[seat.worker] += seat.load
                start = request.source, request.on_delta is not None
            seat.is_busy, work = True, (self._readings.turn, seat.number, start, finished, room, ends)
            return seat.worker, Call(work, partial(self._after_turn, request, seat), not ends, request.source.seconds)

    def _after_turn(self, request: Request, seat: _Seat, result: Any) -> None:
        if isinstance(result, Progress):
            self._note(request, seat, result)
        elif result is None or isinstance(result, WorkerError):
            self._lose(request, seat, result or BystanderError("crashed"))
        else:
            seat.is_open = False
            request.end(result)
        seat.is_busy = False
        self._scheduler.changed.set()
        if self._pool.size:
            self.wake(request)

    def _note(self, request: Request, seat: _Seat, progress: Progress) -> None:
        request.source.learned, seat.has_work = progress.learned, progress.has_work
        if progress.is_read and not request.is_read:
            with self._lock:
                self._unload(seat)
        self._scheduler.note(request, progress.chunks, progress.is_read)
        text, seat.repeated = progress.delta[seat.repeated :], max(seat.repeated - len(progress.delta), 0)
        if text and request.on_delta and request.outcome is None:
            seat.told += len(text)
            request.on_delta(text)
        if progress.outcome is not None:
            seat.is_open = False
            request.end(progress.outcome)

    def _lose(self, request: Request, seat: _Seat, error: WorkerError) -> None:
        """One death may be the system's doing, so a request is blamed for the second."""
        with self._lock:
            self._unload(seat)
        seat.deaths += not isinstance(error, BystanderError)
        seat.is_open, seat.has_work, seat.repeated = False, False, seat.told
        if seat.deaths > 1:
            request.end(killed_its_worker(request.source.name, error))
        else:
            request.is_lost = True

    def _unload(self, seat: _Seat) -> None:
        self._loads[seat.worker] -= seat.load
        seat.load = 0.0
