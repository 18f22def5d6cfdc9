"""Clips that come and go while the device works, and share its batches."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from ..data.audio.waveforms import Clip
from ..execution.decoding import Counts
from .options import DecodingOptions
from .transcript import Transcript


class Ticket:
    """One clip in a line."""

    def __init__(self) -> None:
        self.ready: deque[Any] = deque()
        """Pieces that wait for the device. Whoever makes them appends them here."""
        self.warnings: list[str] = []
        """A sentence on each hint that could not be used."""

    def pieces(self) -> Iterator[Any]:
        """All that the host must do ahead of the device, for any thread."""
        raise NotImplementedError

    @property
    def is_on_device(self) -> bool:
        """Whether a piece that was taken is unfinished."""
        return False

    def news(self) -> str:
        """The text that has been settled since the last call. Joined, these are the start of the result's."""
        raise NotImplementedError

    def result(self) -> Transcript:
        """Once every piece is finished, in any thread."""
        raise NotImplementedError


class Line:
    """Only `ticket` and `tokens_of` may be called beside the thread that owns the device."""

    rows: int
    """How many windows of a long clip fill the device."""
    language: str | None = None
    """The only one that the model hears, where that is known and its results do not say."""

    def __init__(self) -> None:
        self.counts = Counts()

    def warm_up(self) -> None:
        """Meet every shape and graph that any ticket can need."""
        raise NotImplementedError

    def ticket(self, clip: Clip, options: DecodingOptions, languages: Sequence[str], divided: bool) -> Ticket:
        """Refuses what would make the result wrong. The clip is in one of `languages`, if any are given.

        With `divided`, a short clip gets what it needs to be divided into sentences, where that changes no text.
        """
        raise NotImplementedError

    def tokens_of(self, text: str) -> list[int]:
        return []

    def has_work(self, tickets: Sequence[Ticket]) -> bool:
        return any(ticket.ready or ticket.is_on_device for ticket in tickets)

    def turn(self, tickets: Sequence[Ticket]) -> Sequence[Ticket]:
        """One short stretch of work, for the first of `tickets` before the others. Returns those it took a piece of."""
        raise NotImplementedError

    def drop(self, ticket: Ticket) -> None:
        """Stop its unfinished pieces."""
