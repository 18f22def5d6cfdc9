"""Whose turn it is, and how far each request's audio is read ahead."""

import threading

from .request import Batcher, Chunk, Offer, Request

_SPARE_BATCHES = 2


class Scheduler:
    """Online, requests take turns: one that was served goes behind the others, and none is waited for.

    Offline they have one owner, so they keep their order, and the scheduler waits for audio that is being read.
    The batches then depend on the input alone, and a run gives the same rounding each time.
    """

    def __init__(self, batcher: Batcher, is_offline: bool) -> None:
        self._batcher, self._is_offline, self._lock = batcher, is_offline, threading.Lock()
        self.requests: list[Request] = []
        self.changed = threading.Event()
        """Whoever changes a request sets it."""

    def add(self, request: Request) -> None:
        with self._lock:
            self.requests.append(request)

    def remove_ended(self) -> list[Request]:
        ended = [request for request in self.requests if request.outcome is not None]
        with self._lock:
            for request in ended:
                self.requests.remove(request)
        return ended

    def schedule(self, more_to_come: bool) -> list[Offer] | None:
        """What the next batch may take, the most urgent first. None if more requests should be added first."""
        offers, batches = [], 0.0
        for request in self.requests[:]:
            if chunks := self._await_offer(request):
                offers.append(Offer(request, chunks))
                if self._is_offline and (batches := batches + self._batches(chunks)) > self._batcher.lookahead - 1e-9:
                    return offers
        return None if more_to_come else offers

    def rotate(self, offers: list[Offer]) -> None:
        """After a step on `offers`."""
        if not self._is_offline:
            served = {request for request, chunks in offers if not request.chunks or request.chunks[0] is not chunks[0]}
            with self._lock:
                self.requests = sorted(self.requests, key=served.__contains__)

    def room(self) -> float:
        """How many more batches' worth of requests an offline caller should add."""
        offers = ((request, self._offer_of(request)) for request in self.requests)
        load = sum(request.batches if some is None else self._batches(some) for request, some in offers)
        return self._batcher.lookahead + _SPARE_BATCHES - load

    def read_ahead(self, request: Request) -> int:
        """In chunks. Online the requests share this room, so that many long ones take little memory."""
        chunks = list(request.chunks)
        rows = self._batcher.rows_for(chunks[0].samples) if chunks else 1
        return max(_SPARE_BATCHES * rows // (1 if self._is_offline else len(self.requests) or 1), 2)

    def _await_offer(self, request: Request) -> list[Chunk]:
        if (chunks := self._offer_of(request)) is not None:
            return chunks
        while (chunks := self._offer_of(request)) is None:
            self.changed.wait()
            self.changed.clear()
        self.changed.set()  # Other requests may have changed too.
        return chunks

    def _offer_of(self, request: Request) -> list[Chunk] | None:
        """Up to one batch of its chunks. None while it is worth waiting for more."""
        is_all, chunks = request.is_read or not (self._is_offline and request.audio), list(request.chunks)
        if request.outcome is not None or (request.stream.is_sequential and request.running):
            return []
        most = 1 if request.stream.is_sequential or not chunks else self._batcher.rows_for(chunks[0].samples)
        return chunks[:most] if is_all or len(chunks) >= most else None

    def _batches(self, chunks: list[Chunk]) -> float:
        return len(chunks) / self._batcher.rows_for(chunks[0].samples) if chunks else 0.0
