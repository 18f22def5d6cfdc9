"""The engine: `add`, `feed` and `abort` from any thread, and `step` from the one that owns the device."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ...data.audio.waveforms import Waveform
from .request import Batcher, Request
from .scheduler import Scheduler
from .workers import Workers


class Engine:
    def __init__(
        self,
        batcher: Batcher,
        device_lock: AbstractContextManager[Any],
        threads: int,
        is_offline: bool,
        initializer: Callable[[], object] | None = None,
    ) -> None:
        """Several engines may share a `batcher` and its `device_lock`. Each host thread first calls `initializer`."""
        self.batcher, self._device_lock, self.scheduler = batcher, device_lock, Scheduler(batcher, is_offline)
        self._workers = Workers(self.scheduler, threads, initializer)

    def add(self, request: Request) -> None:
        request.wake = self._workers.wake
        self.scheduler.add(request)
        self._workers.wake(request)

    def feed(self, request: Request, samples: Waveform | None) -> None:
        """The next samples of a request that has no audio of its own. None ends it."""
        request.fed.append(samples)
        self._workers.wake(request)

    def abort(self, request: Request, error: Exception | None = None) -> None:
        """Stop all work on it. Harmless for a request that has ended."""
        request.end(error or InterruptedError("The request was aborted"))
        self.scheduler.changed.set()

    def step(self, more_to_come: bool = False) -> bool:
        """One batch, or a few steps of a decoder. Returns False if there was nothing to do."""
        self.scheduler.changed.clear()
        self._remove_ended()
        if (offers := self.scheduler.schedule(more_to_come) if self.batcher.has_room else []) is None:
            return True
        with self._device_lock:
            if has_work := bool(offers) or self.batcher.is_busy:
                self.batcher.step(offers)
                self.scheduler.rotate(offers)
        return has_work

    def wait(self) -> None:
        """Until another `step` may find work."""
        self.scheduler.changed.wait()

    def run(self, requests: Iterable[Request]) -> Iterator[Any]:
        """Offline work: each request's outcome, in order. They are taken from `requests` as there is room."""
        coming, pending, more_to_come = iter(requests), deque[Request](), True
        while more_to_come or pending:
            room = self.scheduler.room() if more_to_come else 0
            while room > 0 and (more_to_come := (request := next(coming, None)) is not None) and request:
                self.add(request)
                pending.append(request)
                room -= request.batches
            if pending and not self.step(more_to_come) and pending[0].outcome is None:
                self.wait()
            while pending and pending[0].outcome is not None:
                yield pending.popleft().outcome

    def close(self) -> None:
        for request in self.scheduler.requests[:]:
            self.abort(request)
        self._workers.close()
        self._remove_ended()

    def _remove_ended(self) -> None:
        for request in self.scheduler.remove_ended():
            with self._device_lock:
                self.batcher.drop(request)
