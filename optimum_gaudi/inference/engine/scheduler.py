"""Whose turn it is, and how far each request's audio is read ahead."""

import threading
from collections.abc import Callable

from .request import Batcher, Chunk, Offer, Request

_BATCHES_AHEAD = 2


class Scheduler:
    """Online, requests take turns: one that was served goes behind the others, and none is waited for.
    Urgent ones come first.

    Offline they have one owner, and the scheduler waits for audio that is being read. The batches then depend on the
    input alone, and a run gives the same rounding each time, with any number of workers.
    """

    def __init__(self, batcher: Batcher, is_offline: bool, workers: int) -> None:
        self._batcher, self._is_offline, self._lock = batcher, is_offline, threading.Lock()
        self._waits = is_offline and batcher.order != "ready"
        self._most_batches = batcher.lookahead + max(_BATCHES_AHEAD, batcher.lookahead // 2, 2 * workers)
        self.requests: list[Request] = []
        self.changed = threading.Event()
        """Whoever changes a request sets it."""

    def add(self, request: Request) -> None:
        with self._lock:
            self.requests.append(request)

    def note(self, request: Request, chunks: list[Chunk], is_read: bool) -> None:
        """What a worker has cut."""
        if chunks or is_read > request.is_read:
            waiting = [*list(request.chunks), *chunks]
            request.batches = len(waiting) / self._rows_for(waiting) if is_read else max(request.batches, 1)
            request.chunks += chunks
            request.is_read = is_read

    def remove_ended(self) -> list[Request]:
        """Returns those, and also the lost ones, which stay."""
        stopped = [request for request in self.requests if request.outcome is not None or request.is_lost]
        if ended := {request for request in stopped if request.outcome is not None}:
            with self._lock:
                self.requests = [request for request in self.requests if request not in ended]
        return stopped

    def schedule(self, more_to_come: bool, wait: Callable[[], object]) -> list[Offer] | None:
        """What the next batch may take, the most urgent first. None if more requests should be added first."""
        offers, room = [], self._batcher.lookahead - 1e-9 if self._is_offline else float("inf")
        for request in self.requests[:] if self._is_offline else self._by_urgency():
            if (offer := request.offer or self._await_offer(request, wait)).chunks:
                offers.append(offer)
                if (room := room - offer.batches) < 0:
                    return offers
        return None if more_to_come and self._waits else offers

    def rotate(self, offers: list[Offer]) -> None:
        """After a step on `offers`. Offline, those that were served go behind the last one that was offered."""
        if not offers or (self._is_offline and self._batcher.order != "turns"):
            return
        waiting = (offer for offer in offers if offer.request.offer is not offer and offer.request.batches)
        served = {request for request, chunks, _ in waiting if not request.chunks or request.chunks[0] is not chunks[0]}
        if served:
            with self._lock:
                end = self.requests.index(offers[-1].request) + 1 if self._is_offline else len(self.requests)
                self.requests = sorted(self.requests[:end], key=served.__contains__) + self.requests[end:]

    def room(self) -> float:
        """How many more batches' worth of requests an offline caller should add. A long one counts as one."""
        return self._most_batches - sum([each.batches if each.batches < 1 else 1 for each in self.requests])

    def room_of(self, request: Request) -> int:
        """How many more chunks to cut. Online the requests share this room, so many long ones take little memory."""
        rows = self._rows_for(chunks := list(request.chunks))
        most = max(_BATCHES_AHEAD * rows // (1 if self._is_offline else len(self.requests) or 1), 2)
        return max(most - len(chunks), 0)

    def _by_urgency(self) -> list[Request]:
        requests = sorted(self.requests, key=lambda request: not request.is_urgent)
        urgent = [request for request in requests if request.is_urgent]
        is_due = any(request.running or request.chunks or not request.is_read for request in urgent)
        return urgent if is_due and not self._batcher.has_free_rows else requests

    def _await_offer(self, request: Request, wait: Callable[[], object]) -> Offer:
        if (offer := self._offer_of(request)) is not None:
            return offer
        while (offer := self._offer_of(request)) is None:
            wait()
            self.changed.clear()
        self.changed.set()  # Other requests may have changed too.
        return offer

    def _offer_of(self, request: Request) -> Offer | None:
        """Up to one batch of its chunks. None while it is worth waiting for more."""
        is_read, chunks = request.is_read, list(request.chunks)
        if request.outcome is not None or request.is_lost or (request.is_sequential and request.running):
            return Offer(request, [], 0)
        rows = self._rows_for(chunks)
        most = 1 if request.is_sequential else rows
        if len(chunks) < most and self._waits and not is_read:
            return None
        offer = Offer(request, chunks[:most], min(len(chunks), most) / rows)
        request.offer = offer if is_read else None
        return offer

    def _rows_for(self, chunks: list[Chunk]) -> int:
        return self._batcher.rows_for(chunks[0].samples) if chunks else 1
