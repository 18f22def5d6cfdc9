"""Taking clips through a model in batches of similar length, and giving the results back in input order."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from ..data.audio.decoders import AudioError
from ..data.audio.waveforms import Clip, Waveform, sample_count
from ..data.batching.buckets import Shape
from ..data.batching.loading import FILLER, Slot, SpeechDataset
from ..data.batching.threads import prefetched
from ..execution.runner import Runner
from ..log import logger
from ..models.frontend import Frontend
from .transcript import Transcript

STATIC_ROWS = 8
_DYNAMIC_ROWS = 64
# Clips are sorted by length within so many batches. More would save padding, but hold results back.
_BATCHES_PER_GROUP = 16


@dataclass
class Usage:
    """The work of one call."""

    started: float = field(default_factory=time.perf_counter)
    """After warm-up."""
    real_samples: int = 0
    samples: int = 0
    shapes: set[tuple[int, int]] = field(default_factory=set)

    def count(self, shape: Shape, lengths: Iterable[int]) -> None:
        self.real_samples += sum(lengths)
        self.samples += shape.rows * shape.samples
        self.shapes.add((shape.rows, shape.samples))


@dataclass(frozen=True)
class DecodingOptions:
    """The keywords of `Transcriber` that change a text. An engine refuses those that do not apply to it."""

    window_seconds: float | None = None
    language: str | None = None
    task: str | None = None
    timestamps: bool = False


class Engine:
    """A kind of model supplies its shapes, one batch's transcripts, and those of a clip too long for one row."""

    longest_row: int
    """In samples."""
    language: str | None
    """The one that was asked for."""
    measure: Callable[[Sequence[Clip]], object] | None = None
    """Is given the clips of each call first."""

    def __init__(self, runner: Runner, frontend: Frontend, batch_size: int | None) -> None:
        self.runner, self.frontend, self.batch_size = runner, frontend, batch_size
        self.is_static, self.sampling_rate = runner.plan.is_static, frontend.sampling_rate
        self.usage, self._filler_batch = Usage(), SpeechDataset([], frontend).filler_batch
        logger.info(runner.describe(with_loss=False))

    def transcribe(self, clips: Sequence[Clip]) -> Iterator[Transcript | AudioError]:
        """One result per clip, each as soon as it and all before it are done. Every header must be readable."""
        lengths = [sample_count(clip, self.sampling_rate) for clip in clips]
        self.runner.model.eval()
        if self.measure is not None:
            self.measure(clips)
        self._prepare(clips, lengths)
        self.usage, warn_once = Usage(), cache(partial(logger.warning, "%s"))
        for group in self._groups(lengths):
            short = [index for index in group if lengths[index] <= self.longest_row]
            results = dict(zip(short, self._transcribe_short([clips[index] for index in short]), strict=True))
            for index in group:
                try:
                    result = results.get(index) or self._transcribe_long(clips[index])
                except AudioError as error:
                    result = error
                for repair in clips[index].repairs.values():
                    warn_once(repair)
                yield result

    def spaced_like(self, reference: str, text: str) -> str:
        """`text` as it is to be scored against `reference`."""
        return text

    def unpadded_inputs(self, excerpts: Sequence[tuple[Clip, Waveform]]) -> list[dict[str, Tensor]]:
        """For each, the inputs of one forward pass that computes what transcribing it would, and on no padding."""
        raise NotImplementedError

    def _unpadded_length(self, length: int, smallest: int) -> int:
        """Where each new shape costs a compilation, the end is cut off to leave one of a few."""
        if not self.runner.backend.needs_static_shapes or length < smallest:
            return length
        rung = smallest << (length // smallest).bit_length() - 1 >> 1
        return length // rung * rung

    def _prepare(self, clips: Sequence[Clip], lengths: Sequence[int]) -> None:
        """Choose the shapes for clips of these lengths, and warm them up."""
        raise NotImplementedError

    def _shape_for(self, longest: int, clips: int) -> Shape:
        """Of the next batch, when so many `clips` are left."""
        raise NotImplementedError

    def _transcribe_batch(
        self, batch: Mapping[str, Tensor], lengths: list[int], clips: Sequence[Clip]
    ) -> list[Transcript | None]:
        """Of `clips`, which are its first rows. None for a row that turns out to need the treatment of a long clip."""
        raise NotImplementedError

    def _transcribe_long(self, clip: Clip) -> Transcript:
        raise NotImplementedError

    def _rows_for(self, width: int, clips: int) -> int:
        """Where a new shape is free, a batch has no filler."""
        if self.is_static:
            return min(self.batch_size or STATIC_ROWS, 1 << max(clips - 1, 0).bit_length())
        fitting = int(self.runner.backend.batch_seconds * self.sampling_rate) // max(width, 1)
        return min(self.batch_size or max(min(fitting, _DYNAMIC_ROWS), 1), clips)

    def _groups(self, lengths: Sequence[int]) -> Iterator[range]:
        rows = self.batch_size or (STATIC_ROWS if self.is_static else None)
        first, batches = 0, 0.0
        for index, length in enumerate(lengths):
            batches += 1 / (rows or self._rows_for(length, _DYNAMIC_ROWS))
            if batches >= _BATCHES_PER_GROUP - 1e-9 or index == len(lengths) - 1:
                yield range(first, index + 1)
                first, batches = index + 1, 0.0

    def _transcribe_short(self, clips: Sequence[Clip]) -> list[Transcript | AudioError | None]:
        dataset = SpeechDataset(clips, self.frontend)

        def batches() -> Iterator[tuple[Shape, list[int], dict[str, Any]]]:
            order = np.argsort(np.negative(dataset.lengths), kind="stable").tolist()
            while order:
                shape = self._shape_for(dataset.lengths[order[0]], len(order))
                members, order = order[: shape.rows], order[shape.rows :]
                rows = dataset.__getitems__(
                    [Slot(clip, shape) for clip in members + [FILLER] * (shape.rows - len(members))]
                )
                yield shape, [row.samples for row in rows], dataset.collate(rows)

        results: dict[int, Transcript | AudioError | None] = {}
        for shape, lengths, batch in prefetched(batches()):
            self.usage.count(shape, lengths)
            rows = batch["clips"].tolist()
            transcripts = self._transcribe_batch(batch, lengths, [clips[row] for row in rows if row != FILLER])
            results.update(zip(rows, transcripts, strict=True))
            results.update({clip: AudioError(problem) for clip, problem in batch.get("problems", {}).items()})
        return [results[index] for index in range(len(clips))]
