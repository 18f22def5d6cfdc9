"""The engine: `add` and `abort` from any thread, and `step` from the one that owns the device."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ...workers.pool import Pool
from .request import Batcher, Request
from .scheduler import Scheduler
from .turns import Readings
from .workers import Workers


class Engine:
    def __init__(
        self, batcher: Batcher, device_lock: AbstractContextManager[Any], hosts: Callable[[Any], Pool], is_offline: bool
    ) -> None:
        """Several engines may share a `batcher` and its `device_lock`. `hosts` starts the workers, which inherit
        its argument.
        """
        self.batcher, self._device_lock, self.hosts = batcher, device_lock, hosts(readings := Readings())
        self.scheduler = Scheduler(batcher, is_offline, self.hosts.size)
        self._workers = Workers(self.scheduler, self.hosts, readings)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)
        self._workers.add(request)

    def abort(self, request: Request, error: Exception | None = None) -> None:
        """Stop all work on it. Harmless for a request that has ended."""
        request.end(error or InterruptedError("The request was aborted"))
        self.scheduler.changed.set()

    def step(self, more_to_come: bool = False) -> bool:
        """One batch, or a few steps of a decoder. Returns False if there was nothing to do."""
        self.scheduler.changed.clear()
        self._remove_ended()
        if (offers := self.scheduler.schedule(more_to_come, self._starve) if self.batcher.has_room else []) is None:
            return True
        with self._device_lock:
            if has_work := bool(offers) or self.batcher.is_busy:
                self.batcher.step(offers)
                self.scheduler.rotate(offers)
        return has_work

    def wait(self) -> None:
        """Until another `step` may find work."""
        is_reading = any(not each.is_read for each in self.scheduler.requests)
        self._starve() if is_reading else self.scheduler.changed.wait()

    def run(self, requests: Iterable[Request]) -> Iterator[Any]:
        """Offline work: each request's outcome, in order. They are taken from `requests` as there is room."""
        coming, pending, more_to_come = iter(requests), deque[Request](), True
        while more_to_come or pending:
            room = self.scheduler.room() if more_to_come else 0
            while room > 0 and (more_to_come := (request := next(coming, None)) is not None) and request:
                self.add(request)
                pending.append(request)
                room -= min(request.batches, 1)
            if pending and not self.step(more_to_come) and pending[0].outcome is None:
                self.wait()
            while pending and pending[0].outcome is not None:
                yield pending.popleft().outcome

    def close(self) -> None:
        for request in self.scheduler.requests[:]:
            self.abort(request)
        self.hosts.close()
        self._remove_ended()

    def _starve(self) -> None:
        """Waits for the host. The device's own work ends first, so that only its idle time is counted."""
        with self._device_lock:
            self.batcher.drain()
        started = time.perf_counter()
        self.scheduler.changed.wait()
        self.batcher.usage.waited += time.perf_counter() - started

    def _remove_ended(self) -> None:
        for request in self.scheduler.remove_ended():
            request.offer = None
            if request.running:
                with self._device_lock:
                    self.batcher.drop(request)
            if request.outcome is None:
                request.begin()
                self._workers.wake(request)
