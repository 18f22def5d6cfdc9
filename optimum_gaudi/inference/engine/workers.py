"""Host work beside the device: decoding audio, cutting it, making features, and joining outputs."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from .request import Request
from .scheduler import Scheduler

_TURN_SECONDS = 0.02


class Workers:
    """A request has one thread at a time, for a short turn. So hours of silence hold up no other request."""

    def __init__(self, scheduler: Scheduler, threads: int, initializer: Callable[[], object] | None = None) -> None:
        """With no `threads`, whoever wakes a request does its work at once."""
        self._scheduler, self._lock, self._busy = scheduler, threading.Lock(), set[Request]()
        self._pool = ThreadPoolExecutor(threads, "host", initializer) if threads else None

    def wake(self, request: Request) -> None:
        with self._lock:
            if request in self._busy or self._next_work(request) is None:
                return
            self._busy.add(request)
            if self._pool:
                self._pool.submit(self._take_turn, request)
                return
        self._take_turn(request)

    def close(self) -> None:
        """Call it once every request has ended."""
        with self._lock:
            pool, self._pool = self._pool, None
        if pool:
            pool.shutdown()

    def _next_work(self, request: Request) -> Callable[[], None] | None:
        return request.next_work(self._scheduler.read_ahead(request))

    def _take_turn(self, request: Request) -> None:
        deadline = time.perf_counter() + _TURN_SECONDS
        try:
            while (work := self._next_work(request)) and not (self._pool and time.perf_counter() > deadline):
                work()
        except Exception as error:
            request.end(error)
        finally:
            self._busy.remove(request)
            self._scheduler.changed.set()
        self.wake(request)
