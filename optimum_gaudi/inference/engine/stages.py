"""The batcher for transducers: a chunk is first a row of the encoder, and then has a slot of the decoder."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...backends.memory import explained_if_out_of_memory
from ...data.batching.buckets import Shape
from ...execution.runner import Runner
from ...execution.transducing import Walk, Walks
from ...models.frontend import Frontend
from ...models.transducer.boosting import Automaton
from .request import Chunk, Offer, Request
from .rows import OUT_OF_MEMORY, STATIC_ROWS, RowBatcher

# A step reads all the decoder's weights whatever its rows, so the slots hold several batches.
_BATCHES_IN_SLOTS, _MOST_DYNAMIC_ROWS = 4, 32
# With 12.5 frames a second, less would leave a CPU's products too few rows to pay for reading the weights.
# A server keeps to less, as each request waits for the batch before it.
_LEAST_BATCH_SECONDS = 20.0


class StagedBatcher(RowBatcher):
    """The frames stay on the device. A request's `task` is its hotwords, and a chunk's output its path."""

    walks: Walks
    """Is made by `warm_up`."""

    def __init__(self, runner: Runner, frontend: Frontend, batch_size: int | None) -> None:
        super().__init__(runner, frontend, batch_size, None)  # type: ignore[arg-type]
        self._rehearsed = None
        self._encodes_alone = bool(runner.plan.layers and runner.plan.layers.magnifies_rounding)
        self._batch_size = batch_size  # Chunks that are encoded one by one are still decoded together.
        self._rows = batch_size or (STATIC_ROWS if self._is_static else _MOST_DYNAMIC_ROWS)
        self.longest = 0
        """The samples of the longest chunk that it must be ready for."""

    @property
    def is_busy(self) -> bool:
        return hasattr(self, "walks") and bool(self.walks.busy)

    @property
    def has_room(self) -> bool:
        return self.walks.room >= self._rows

    def rows_for(self, samples: int) -> int:
        return min(super().rows_for(samples), self._rows)

    def warm_up(self, shapes: Iterable[Shape], is_online: bool) -> None:
        self.drain()  # The chunks of a generator that its caller has left suspended.
        model = self._runner.prepare()
        self._batch_seconds = max(self._runner.backend.batch_seconds, 0 if is_online else _LEAST_BATCH_SECONDS)
        shapes = {*shapes, *self._shapes}
        # Twice the longest chunk is more than any shape for it, so that a later call needs no other state.
        frames = self._frontend.count_frames([max(self.longest * (1 + self._is_static), 1)])[0] + 1
        with explained_if_out_of_memory(OUT_OF_MEMORY):
            self.walks = Walks(self._runner, model, _BATCHES_IN_SLOTS * self._rows, frames, self.usage.counts)
        if self._is_static and self.walks.state is not self._rehearsed:
            self._shapes, self._rehearsed = set(), self.walks.state
        super().warm_up(shapes, is_online)
        self.walks.counts = self.usage.counts

    def step(self, offers: Sequence[Offer]) -> None:
        with explained_if_out_of_memory(OUT_OF_MEMORY):
            if rows := self.take(offers) if offers and self.has_room else []:
                chunks = [chunk for _, chunk in rows]
                self.walks.admit(self._encode(chunks), self._walks(chunks, [each.task for each, _ in rows], rows))
            self._advance()
        if self._is_online and self._runner.backend.is_synchronous:  # The next batch would delay these for seconds.
            self.drain()

    def drain(self) -> None:
        with explained_if_out_of_memory(OUT_OF_MEMORY):
            while self.is_busy:
                self._advance()

    def drop(self, request: Request) -> None:
        self.walks.drop(lambda walk: walk.owner[0] is request)

    def compute(self, chunks: Sequence[Chunk], tasks: Sequence[Any]) -> list[Any]:
        self.walks.counts = self.usage.counts
        with explained_if_out_of_memory(OUT_OF_MEMORY):
            return self.walks.complete(self._encode(chunks), self._walks(chunks, tasks, chunks))

    def _advance(self) -> None:
        for walk in self.walks.advance():
            request, chunk = walk.owner
            request.complete(chunk, walk.path)

    def _walks(self, chunks: Sequence[Chunk], tasks: Sequence[Any], owners: Sequence[Any]) -> list[Walk]:
        return list(map(Walk, self._frontend.count_frames([chunk.samples for chunk in chunks]), tasks, owners))

    def _encode(self, chunks: Sequence[Chunk]) -> Tensor:
        if not self._encodes_alone:
            return self._forward(self._collate(chunks)).pooler_output
        return pad_sequence([self._forward(self._collate([each])).pooler_output[0] for each in chunks], True)

    def _count_step(self, real_rows: int, rows: int) -> None:
        """Only the decoder's are counted."""

    def _rehearse(self, batch: Mapping[str, Tensor]) -> None:
        """With hotwords, as any later call may bring some."""
        starts, arcs = np.zeros((self._model.config.vocab_size, 2), np.int32), np.zeros((1, 4), np.int32)
        with explained_if_out_of_memory(OUT_OF_MEMORY), torch.no_grad():
            self.walks.complete(self._forward(batch).pooler_output, [Walk(1, Automaton(object(), starts, arcs))])
