"""Taking clips through an encoder in batches of similar length, and long ones in overlapping windows."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..backends.memory import explained_if_out_of_memory
from ..data.audio.decoders import AudioError
from ..data.audio.waveforms import Clip, load, sample_count
from ..data.batching.buckets import Shape, plan_buckets, round_up_to_ladder
from ..data.batching.loading import FILLER, Slot, SpeechDataset
from ..data.batching.threads import prefetched
from ..errors import UsageError
from ..execution.runner import Runner
from ..execution.warm_up import warm_up
from ..log import logger
from ..models.frontend import Frontend
from .engine import STATIC_ROWS, Engine, Result
from .windows import Window, slide

ONE_PASS_SECONDS = 40
"""Clips up to this length are heard whole, as stock transformers hears them."""
_OVERLAP_SHARE = 3 / 8
_DYNAMIC_ROWS, _STATIC_BUCKETS = 64, 8
# Clips are sorted by length within so many batches. More would save padding, but hold results back.
_BATCHES_PER_GROUP = 16
_OUT_OF_MEMORY = "Lower --batch_size or --window_seconds."


class Collector(Protocol):
    """Makes one clip's result. A short clip is a single window."""

    def add(self, first_frame: int, row: Any) -> None:
        """What the model gave for the next window."""

    def result(self, seconds: float) -> Any: ...


class BatchedEngine(Engine[Result]):
    """A kind of model supplies what it reads of a batch, and a `Collector`."""

    default_window_seconds: float
    fewest_frames = 0

    def __init__(
        self, runner: Runner, frontend: Frontend, batch_size: int | None, window_seconds: float | None
    ) -> None:
        if window_seconds is not None and not 1 <= window_seconds <= 600:
            raise UsageError(f"The window is {window_seconds} s. Choose from 1 to 600 seconds.")
        if runner.plan.layers and runner.plan.layers.magnifies_rounding:
            if (batch_size or 1) > 1:
                logger.info(
                    "In %s each clip is heard by itself, whatever the batch size.", runner.plan.layers.precision
                )
            batch_size = 1
        super().__init__(runner, frontend, batch_size)
        self._model, self.stride = runner.model, frontend.samples_per_frame
        self.window = round((window_seconds or self.default_window_seconds) * self.sampling_rate)
        self._hop = int(self.window * (1 - _OVERLAP_SHARE)) // self.stride * self.stride
        self.longest_row = self.window if window_seconds else ONE_PASS_SECONDS * self.sampling_rate
        self._shapes: list[Shape] = []
        self._warm_shapes: set[Shape] = set()

    def collector(self) -> Collector:
        raise NotImplementedError

    def _read(self, outputs: Any, frames: list[int]) -> list[Any]:
        """On the host, what is kept of each of the first rows, which have so many real `frames`."""
        raise NotImplementedError

    def predict(self, batch: Mapping[str, Tensor], lengths: Sequence[int] = ()) -> list[Any]:
        """For the first rows, which have so many samples."""
        return self._collect(self._launch(batch), lengths)

    @torch.no_grad()
    def _launch(self, batch: Mapping[str, Tensor]) -> Any:
        with explained_if_out_of_memory(_OUT_OF_MEMORY):
            names = [self.frontend.input_name, "attention_mask"]
            if not self.is_static and batch["attention_mask"][:, -1:].all():
                names.pop()
            outputs = self.runner.forward(self._model, {name: batch[name].to(self._model.device) for name in names})
            self.runner.backend.mark_step()
            return outputs

    def _collect(self, outputs: Any, lengths: Sequence[int]) -> list[Any]:
        with explained_if_out_of_memory(_OUT_OF_MEMORY):
            return self._read(outputs, self.frontend.count_frames(lengths))

    def _predicted(self, batches: Iterator[tuple[Shape, list[int], Any, Any]]) -> Iterator[tuple[Any, list[Any]]]:
        """From a shape, its rows' lengths, a batch and a note, that note and the rows.

        The device has begun the next batch when one is handed out, so the host's work on it costs no time.
        """
        done: list[tuple[Any, list[Any]]] = []
        for shape, lengths, batch, note in prefetched(batches):
            self.usage.count(shape, lengths)
            outputs = self._launch(batch)
            yield from done
            done = [(note, self._collect(outputs, lengths))]
        yield from done

    def windows(self, clip: Clip) -> Iterator[Window]:
        if sample_count(clip, self.sampling_rate) <= self.longest_row:
            yield Window(0, load(clip, self.sampling_rate))
        else:
            yield from slide(clip.blocks(self.sampling_rate), self.window, self._hop, self.stride)

    def warm_up(self, shapes: Iterable[Shape]) -> None:
        """Batches come in these from now on, if shapes are fixed."""
        self._model, self._shapes = self.runner.prepare(), sorted(shapes)
        if new := set(self._shapes) - self._warm_shapes:
            warm_up(self.runner, new, self._filler_batch, self.predict, training=False)
            self._warm_shapes |= new

    def rows_for(self, width: int, clips: int) -> int:
        """Where a new shape is free, a batch has no filler."""
        if self.is_static:
            return min(self.batch_size or STATIC_ROWS, 1 << max(clips - 1, 0).bit_length())
        fitting = int(self.runner.backend.batch_seconds * self.sampling_rate) // max(width, 1)
        return min(self.batch_size or max(min(fitting, _DYNAMIC_ROWS), 1), clips)

    def _prepare(self, clips: Sequence[Clip], lengths: Sequence[int]) -> None:
        shapes = set()
        if self.is_static:
            # Rows and widths come from fixed ladders, so that later calls meet the same shapes again.
            short = [round_up_to_ladder(length, self.sampling_rate) for length in lengths if length <= self.longest_row]
            windows = sum(math.ceil(length / self._hop) for length in lengths if length > self.longest_row)
            rows = self.rows_for(0, len(short) + windows)
            shapes = set(plan_buckets(short, rows, _STATIC_BUCKETS - bool(windows)).shapes)
            shapes |= {Shape(rows, round_up_to_ladder(self.window, self.sampling_rate))} if windows else set()
        self.warm_up(shapes)

    def _shape_for(self, longest: int, clips: int) -> Shape:
        """Of the next batch, when so many `clips` are left."""
        if self.is_static:
            return next(shape for shape in self._shapes if shape.samples >= longest)
        return Shape(self.rows_for(longest, clips), longest)

    def _results(self, clips: Sequence[Clip], lengths: Sequence[int]) -> Iterator[Result | AudioError]:
        for group in self._groups(lengths):
            short = [index for index in group if lengths[index] <= self.longest_row]
            results = dict(zip(short, self._of_short([clips[index] for index in short]), strict=True))
            for index in group:
                try:
                    yield results.pop(index) if index in results else self._of_long(clips[index])
                except AudioError as error:
                    yield error

    def _groups(self, lengths: Sequence[int]) -> Iterator[range]:
        rows = self.batch_size or (STATIC_ROWS if self.is_static else None)
        first, batches = 0, 0.0
        for index, length in enumerate(lengths):
            batches += 1 / (rows or self.rows_for(length, _DYNAMIC_ROWS))
            if batches >= _BATCHES_PER_GROUP - 1e-9 or index == len(lengths) - 1:
                yield range(first, index + 1)
                first, batches = index + 1, 0.0

    def _of_short(self, clips: Sequence[Clip]) -> list[Result | AudioError]:
        dataset = SpeechDataset(clips, self.frontend)

        def batches() -> Iterator[tuple[Shape, list[int], Any, Any]]:
            order = np.argsort(np.negative(dataset.lengths), kind="stable").tolist()
            while order:
                shape = self._shape_for(dataset.lengths[order[0]], len(order))
                members, order = order[: shape.rows], order[shape.rows :]
                rows = dataset.__getitems__(
                    [Slot(clip, shape) for clip in members + [FILLER] * (shape.rows - len(members))]
                )
                real = rows[: len(members)]
                yield shape, [row.samples for row in real], dataset.collate(rows), real

        results: dict[int, Result | AudioError] = {}
        for rows, predicted in self._predicted(batches()):
            for row, heard in zip(rows, predicted, strict=True):
                (collector := self.collector()).add(0, heard)
                clip = clips[index := row.slot.clip]
                results[index] = AudioError(row.problem) if row.problem else self._result(clip, collector, row.samples)
        return [results[index] for index in range(len(clips))]

    def _of_long(self, clip: Clip) -> Result | AudioError:
        expected = math.ceil(sample_count(clip, self.sampling_rate) / self._hop)
        windows, collector, end = self.windows(clip), self.collector(), 0

        def batches() -> Iterator[tuple[Shape, list[int], Any, Any]]:
            while some := list(islice(windows, self._shape_for(self.window, expected).rows)):
                shape = self._shape_for(self.window, len(some))
                waveforms = [window.samples for window in some]
                yield shape, list(map(len, waveforms)), self._filler_batch(shape, waveforms), some

        for some, predicted in self._predicted(batches()):
            end = some[-1].start + len(some[-1].samples)
            for window, row in zip(some, predicted, strict=True):
                collector.add(window.start // self.stride, row)
        return self._result(clip, collector, end)

    def _result(self, clip: Clip, collector: Collector, samples: int) -> Result | AudioError:
        seconds = samples / self.sampling_rate
        if self.fewest_frames and self.frontend.count_frames([samples])[0] < self.fewest_frames:
            return AudioError(f"{clip.id} has {seconds:.3f} s of audio, too little for this model. Leave it out.")
        return collector.result(seconds)
