"""The batcher for encoders: each chunk is a row of one forward pass."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from ...backends.memory import explained_if_out_of_memory
from ...data.batching.buckets import Shape, plan_buckets, round_up_to_ladder
from ...data.batching.loading import SpeechDataset
from ...execution.runner import Runner
from ...execution.warm_up import warm_up
from ...log import logger
from ...models.frontend import Frontend
from .request import Chunk, Offer, Request, Rows, Usage

STATIC_ROWS = 8
_DYNAMIC_ROWS, _STATIC_BUCKETS, _WIDTHS_PER_DOUBLING = 64, 8, 2
# Online, where a new shape is free, a row shares a batch only with those that are this close in length.
_MOST_PADDING = 1.5
OUT_OF_MEMORY = "Lower --batch_size or --window_seconds."

Fetch = Callable[[], list[Tensor]]


class Reader(Protocol):
    """What comes back of a model's outputs. `tasks` are those of the real rows' requests."""

    def select(self, outputs: Any, tasks: Sequence[Any]) -> list[Tensor]:
        """On the device."""

    def row(self, columns: Sequence[NDArray[Any]], frames: int, task: Any) -> Any:
        """A chunk's output, from its row of each tensor that was selected."""


class RowBatcher:
    """Sorts the offered chunks by length, cuts them into batches, and runs the one that holds the most urgent."""

    lookahead = 16

    def __init__(self, runner: Runner, frontend: Frontend, batch_size: int | None, reader: Reader) -> None:
        if (layers := runner.plan.layers) and layers.magnifies_rounding:
            if (batch_size or 1) > 1:
                logger.info("In %s each clip runs by itself, whatever the batch size.", layers.precision)
            batch_size = 1
        self._runner, self._frontend, self._batch_size, self._reader = runner, frontend, batch_size, reader
        self._is_static, self._is_online, self._model = runner.plan.is_static, False, runner.model
        self.usage, self._shapes = Usage(), set[Shape]()
        self.order: Any = "input" if runner.backend.device.type == "cpu" and not self._is_static else "turns"
        self._launched: tuple[Fetch, Rows] | None = None
        self._batch_seconds, self.has_free_rows = runner.backend.batch_seconds, not runner.backend.is_synchronous

    @property
    def is_busy(self) -> bool:
        return self._launched is not None

    @property
    def has_room(self) -> bool:
        return True

    def rows_for(self, samples: int) -> int:
        if self._batch_size or self._is_static:
            return self._batch_size or STATIC_ROWS
        fitting = int(self._batch_seconds * self._frontend.sampling_rate) // max(samples, 1)
        return max(min(fitting, _DYNAMIC_ROWS), 1)

    def shapes_for(self, lengths: Sequence[int], window: int, windows: int) -> list[Shape]:
        """For whole clips of `lengths`, and so many `windows`. Sizes are rounded, so later calls meet them again."""
        rate, rows = self._frontend.sampling_rate, 1 << max(len(lengths) + windows - 1, 0).bit_length()
        rows, widths = min(self.rows_for(0), rows), [round_up_to_ladder(length, rate) for length in lengths]
        shapes = plan_buckets(widths, rows, _STATIC_BUCKETS - bool(windows)).shapes
        return shapes + [Shape(rows, round_up_to_ladder(window, rate))] * bool(windows)

    def shapes_up_to(self, longest: int, is_online: bool) -> list[Shape]:
        """For chunks whose lengths are not known yet. Online, a lone request gets a shape of one row."""
        widths = [min(rate := self._frontend.sampling_rate, longest)]
        while widths[-1] < longest and self._is_static:
            widths.append(min(round_up_to_ladder(widths[-1] + 1, rate, _WIDTHS_PER_DOUBLING), longest))
        counts = {1 if is_online else self.rows_for(0), self.rows_for(0) if self._is_static else 1}
        return [Shape(rows, width) for rows in counts for width in widths[-(self._runner.plan.max_graphs // 2) :]]

    def warm_up(self, shapes: Iterable[Shape], is_online: bool) -> None:
        """Takes the model's weights as they are now, and meets the shapes that are new."""
        self._model, self._is_online = self._runner.prepare(), is_online
        if new := set(shapes) - self._shapes:
            filler_batch = SpeechDataset([], self._frontend).filler_batch
            warm_up(self._runner, new, filler_batch, self._rehearse, training=False)
            self._shapes |= new
        self.usage = Usage()

    def step(self, offers: Sequence[Offer]) -> None:
        """Offline, a batch is launched before the last one's results are read, so the device always has the next."""
        rows, launched = self.take(offers) if offers else [], None
        if rows:
            launched = self._launch(self._collate([chunk for _, chunk in rows]), [each.task for each, _ in rows]), rows
        self.drain()
        self._launched = launched
        if self._is_online or self._runner.backend.is_synchronous:
            self.drain()

    def drain(self) -> None:
        if launched := self._launched:
            self._launched, (fetch, rows) = None, launched
            outputs = self._fetch(fetch, [chunk for _, chunk in rows], [request.task for request, _ in rows])
            for (request, chunk), output in zip(rows, outputs, strict=True):
                request.complete(chunk, output)

    def drop(self, request: Request) -> None:
        if self._launched and all(owner.outcome is not None for owner, _ in self._launched[1]):
            self._launched = None

    def pieces(self, offers: Sequence[Offer]) -> float:
        """How many of its largest batches the `offers` amount to."""
        widths = [_width(chunk) for offer in offers for chunk in offer.chunks]
        return sum(widths) / max(width * self.rows_for(width) for width in [1, *widths])

    def take(self, offers: Sequence[Offer]) -> Rows:
        """The next batch's."""
        return [(request, request.take()) for request in self._choose(offers)]

    def compute(self, chunks: Sequence[Chunk], tasks: Sequence[Any]) -> list[Any]:
        """Their outputs, at once."""
        return self._fetch(self._launch(self._collate(chunks), tasks), chunks, tasks)

    def _choose(self, offers: Sequence[Offer]) -> list[Request]:
        """The owner of each row of the next batch."""
        rows = [(_width(offer.chunks[0]), offer.request) for offer in offers for _ in offer.chunks]
        rows.sort(key=lambda row: -row[0])
        urgent, first, end = next(index for index, row in enumerate(rows) if row[1] is offers[0].request), 0, 0
        while end <= urgent:
            first, longest = end, rows[end][0]
            shortest = longest / _MOST_PADDING if self._is_online and not self._is_static else 0
            end += sum(length >= shortest for length, _ in islice(rows, first, first + self._most_rows(longest)))
        if self._is_static and (self._is_online or len(rows) >= self.lookahead * self.rows_for(0)):
            first = max(min(first, end - self.rows_for(0)), 0)  # More will come, so longer chunks replace the filler.
        return [request for _, request in rows[first:end]][-self._most_rows(rows[first][0]) :]

    def _most_rows(self, width: int) -> int:
        if not self._is_static:
            return self.rows_for(width)
        return max(shape.rows for shape in self._shapes if shape.samples >= width)

    def _collate(self, chunks: Sequence[Chunk]) -> dict[str, Tensor]:
        shape, rows = Shape(len(chunks), max(map(_width, chunks))), [chunk.inputs for chunk in chunks]
        if self._is_static:
            fitting = (each for each in self._shapes if each.rows >= shape.rows and each.samples >= shape.samples)
            shape = min(fitting, key=lambda each: (each.rows * each.samples, each))
        if not self._is_online:  # A server's set of shapes would grow without end.
            self.usage.count(shape.rows, shape.samples, sum(chunk.samples for chunk in chunks))
        self._count_step(len(rows), shape.rows)
        return self._frontend.collate(rows + [rows[0][:0]] * (shape.rows - len(rows)), shape.samples)

    def _count_step(self, real_rows: int, rows: int) -> None:
        counts = self.usage.counts
        counts.steps, counts.slot_steps = counts.steps + 1, counts.slot_steps + rows
        counts.busy_slot_steps += real_rows

    def _rehearse(self, batch: Mapping[str, Tensor]) -> None:
        self._launch(batch, [])()

    @torch.no_grad()
    def _forward(self, batch: Mapping[str, Tensor]) -> Any:
        names = [self._frontend.input_name, "attention_mask"]
        if not self._is_static and batch["attention_mask"][:, -1:].all():
            names.pop()
        inputs = {name: self._runner.backend.send(batch[name], self._model.device) for name in names}
        return self._runner.forward(self._model, inputs)

    @torch.no_grad()
    def _launch(self, batch: Mapping[str, Tensor], tasks: Sequence[Any]) -> Fetch:
        with explained_if_out_of_memory(OUT_OF_MEMORY):
            selected = self._reader.select(self._forward(batch), tasks)
            self._runner.backend.mark_step()
            return self._runner.backend.fetch_later(selected)

    def _fetch(self, fetch: Fetch, chunks: Sequence[Chunk], tasks: Sequence[Any]) -> list[Any]:
        frames = self._frontend.count_frames([chunk.samples for chunk in chunks])
        with explained_if_out_of_memory(OUT_OF_MEMORY):
            rows = zip(*(column.numpy() for column in fetch()), strict=True)
        return list(map(self._reader.row, rows, frames, tasks))


def _width(chunk: Chunk) -> int:
    return max(chunk.samples, chunk.width)
