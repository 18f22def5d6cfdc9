"""Taking clips through a model in batches of similar length."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..data.audio.decoders import AudioError
from ..data.audio.waveforms import Clip
from ..data.batching.buckets import Shape
from ..data.batching.loading import FILLER, Slot, SpeechDataset
from ..data.batching.threads import prefetched
from .engine import STATIC_ROWS, Engine
from .transcript import Transcript

_DYNAMIC_ROWS = 64
# Clips are sorted by length within so many batches. More would save padding, but hold results back.
_BATCHES_PER_GROUP = 16


class BatchedEngine(Engine):
    """A kind of model supplies its shapes, one batch's transcripts, and those of a clip too long for one row."""

    def _results(self, clips: Sequence[Clip], lengths: Sequence[int]) -> Iterator[Transcript | AudioError]:
        for group in self._groups(lengths):
            short = [index for index in group if lengths[index] <= self.longest_row]
            results = dict(zip(short, self._transcribe_short([clips[index] for index in short]), strict=True))
            for index in group:
                try:
                    yield results.get(index) or self._transcribe_long(clips[index])
                except AudioError as error:
                    yield error

    def _shape_for(self, longest: int, clips: int) -> Shape:
        """Of the next batch, when so many `clips` are left."""
        raise NotImplementedError

    def _transcribe_batch(
        self, batch: Mapping[str, Tensor], lengths: list[int], clips: Sequence[Clip]
    ) -> list[Transcript]:
        """Of `clips`, which are its first rows."""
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

    def _transcribe_short(self, clips: Sequence[Clip]) -> list[Transcript | AudioError]:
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

        results: dict[int, Transcript | AudioError] = {}
        for shape, lengths, batch in prefetched(batches()):
            self.usage.count(shape, lengths)
            rows = batch["clips"].tolist()
            transcripts = self._transcribe_batch(batch, lengths, [clips[row] for row in rows if row != FILLER])
            results.update(zip(rows, transcripts, strict=True))
            results.update({clip: AudioError(problem) for clip, problem in batch.get("problems", {}).items()})
        return [results[index] for index in range(len(clips))]
