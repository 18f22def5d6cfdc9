"""The batcher for decoders: each chunk's task has a slot of one batch, and leaves it as soon as it ends."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...backends.memory import explained_if_out_of_memory
from ...execution.decoding import Batch, Slot, Task, Writing
from ...execution.runner import Runner
from ...execution.stepping import Counts
from .request import Chunk, Offer, Request, Usage

OUT_OF_MEMORY = "Lower --batch_size or --beam_size."


class SlotBatcher:
    """A request's `task` makes a `Task` of each chunk's inputs, and the chunk's output is what that returns."""

    lookahead = 1
    batch: Batch
    """Is made by `warm_up`."""

    def __init__(self, runner: Runner, slots: int, beams: int, no_speech: int | None) -> None:
        self._runner, self._slots, self._beams, self._no_speech = runner, slots, beams, no_speech
        self.order: Any = "ready" if runner.plan.is_static else "input"
        self.usage, self.has_free_rows = Usage(), not runner.backend.is_synchronous
        self._has_met_urgent = False
        """From then on, the last free slot is kept for those."""
        self._warm_state: Any = None

    @property
    def is_busy(self) -> bool:
        return hasattr(self, "batch") and self.batch.is_busy

    @property
    def has_room(self) -> bool:
        return self.batch.has_room

    def rows_for(self, samples: int) -> int:
        return self._slots

    def warm_up(self, rehearsal: Task | None) -> None:
        """Takes the model's weights as they are now. The `rehearsal` runs whenever the graphs are new."""
        with explained_if_out_of_memory(OUT_OF_MEMORY):
            while self.is_busy:  # With the chunks of a generator that its caller has left suspended.
                self.batch.advance()
            self.batch = Batch(self._runner, self._slots, self._beams, Counts(), self._no_speech)
            if rehearsal and self.batch.state is not self._warm_state:
                self.batch.complete([rehearsal] * 2)
                self._warm_state = self.batch.state
        self.usage = Usage()
        self.batch.counts = self.usage.counts

    def step(self, offers: Sequence[Offer]) -> None:
        with explained_if_out_of_memory(OUT_OF_MEMORY):
            request = offers[0].request if offers and self.batch.has_room else None
            self._has_met_urgent |= bool(request and request.is_urgent)
            if request and (request.is_urgent or not self._is_down_to_the_last_slot):
                self.batch.start(partial(_run, request, request.take()), owner=request)
            else:
                self.batch.advance()

    @property
    def _is_down_to_the_last_slot(self) -> bool:
        return self._has_met_urgent and self.batch.is_busy and self.batch.room == 1

    def drain(self) -> None:
        """Each `step` has waited already."""

    def drop(self, request: Request) -> None:
        self.batch.drop(request)


def _run(request: Request, chunk: Chunk, slot: Slot) -> Writing:
    request.complete(chunk, (yield from request.task(chunk.inputs, slot)))
