"""The one thread that owns the device, and the threads that make audio ready for it."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch

from ..inference.sharing import Line, Ticket
from ..inference.transcript import Transcript
from .metrics import Metrics

_FEEDERS = 4

Event = str | Transcript | Exception
"""More text, and at last the result or why there is none."""


class Order:
    """One request's audio on its way. `tell` is called from any thread."""

    def __init__(self, make_ticket: Callable[[Line], Ticket], tell: Callable[[Event], object], streams: bool) -> None:
        self.make_ticket, self.tell, self.streams = make_ticket, tell, streams
        self.ticket: Ticket | None = None
        self.pieces: Iterator[Any] | None = None
        self.error: Exception | None = None
        self.is_being_fed = self.is_exhausted = self.is_cancelled = False
        self.waiting_since: float | None = time.perf_counter()
        """None once the device has taken a piece."""


class Worker:
    """Orders take turns: one that was served goes behind all that have come meanwhile."""

    def __init__(self, line: Line, metrics: Metrics) -> None:
        self.line, self._metrics = line, metrics
        self._inbox: SimpleQueue[Order | None] = SimpleQueue()
        self._orders: list[Order] = []
        self._feeders = ThreadPoolExecutor(_FEEDERS, "feeder", _leave_the_cores_to_the_model)
        self._is_stopped = False

    def submit(self, order: Order) -> None:
        """Its first piece is made during the batch that is under way, in time for the next."""
        order.is_being_fed = True
        self._inbox.put(order)
        self._feeders.submit(self._feed, order)

    def cancel(self, order: Order) -> None:
        """Harmless for one that has ended."""
        order.is_cancelled = True
        self._inbox.put(None)

    def stop(self) -> None:
        self._is_stopped = True
        self._inbox.put(None)

    def run(self) -> None:
        try:
            while not self._is_stopped:
                self._turn()
                self._orders = list(filter(self._tend, self._orders))
                self._metrics.note_queue(self._orders)
        finally:
            self._is_stopped = True
            self._feeders.shutdown(cancel_futures=True)

    def _turn(self) -> None:
        tickets = [order.ticket for order in self._orders if order.ticket]
        if not self.line.has_work(tickets):
            self._read_inbox(waits=True)
            return
        started = time.perf_counter()
        try:
            served = self.line.turn(tickets)
        except Exception as error:  # Such as a lack of memory. The next requests may fare better.
            served = ()
            is_hit = [order for order in self._orders if order.ticket and order.ticket.is_on_device]
            for order in is_hit or self._orders:
                order.error = DeviceError(error)
        self._read_inbox(waits=False)
        self._orders.sort(key=lambda order: order.ticket in served)
        for order in self._orders:
            if order.waiting_since and order.ticket in served:
                self._metrics.queue_seconds.observe(started - order.waiting_since)
                order.waiting_since = None

    def _read_inbox(self, waits: bool) -> None:
        """None in it only says that something has changed."""
        with suppress(Empty):
            while True:
                if order := self._inbox.get(waits):
                    self._orders.append(order)
                waits = False

    def _tend(self, order: Order) -> bool:
        """Whether it goes on."""
        is_exhausted, ticket = order.is_exhausted, order.ticket  # In this order, or a last piece could be missed.
        if order.is_cancelled or order.error:
            if ticket:
                self.line.drop(ticket)
            if order.error:
                order.tell(order.error)
            return False
        if ticket and is_exhausted and not (ticket.ready or ticket.is_on_device):
            self._feeders.submit(_finish, order, ticket)
            return False
        if ticket and order.streams and (text := ticket.news()):
            order.tell(text)
        if not (is_exhausted or order.is_being_fed) and self._has_room(order):
            order.is_being_fed = True
            self._feeders.submit(self._feed, order)
        return True

    def _has_room(self, order: Order) -> bool:
        """Together the orders hold two batches' worth of pieces, and each at least two."""
        return not order.ticket or len(order.ticket.ready) < max(2 * self.line.rows // max(len(self._orders), 1), 2)

    def _feed(self, order: Order) -> None:
        try:
            if order.ticket is None or order.pieces is None:
                order.ticket = order.make_ticket(self.line)
                order.pieces = order.ticket.pieces()
            while self._has_room(order) and not (order.is_cancelled or order.error or self._is_stopped):
                if (piece := next(order.pieces, None)) is None:
                    order.is_exhausted = True
                    break
                order.ticket.ready.append(piece)
                self._inbox.put(None)
        except Exception as error:
            order.error = error
        order.is_being_fed = False
        self._inbox.put(None)


class DeviceError(Exception):
    """No fault of the request."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(str(cause))
        self.__cause__ = cause


def _finish(order: Order, ticket: Ticket) -> None:
    try:
        order.tell(ticket.result())
    except Exception as error:
        order.tell(error)


def _leave_the_cores_to_the_model() -> None:
    """For this thread alone. With a second team of threads, OpenMP would let the model's sleep between operators."""
    torch.get_num_threads()  # Its first call in a thread sets the process's default.
    torch.set_num_threads(1)
