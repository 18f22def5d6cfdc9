"""Examining a buffer's clips on the host workers: their headers, whether they are fit, and their labels."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ...workers.pool import Pool, WorkerError
from ..audio.held import Held
from ..batching.loading import SpeechDataset
from ..corpora.screening import Finding
from ..hosts import killed_its_worker
from ..utterance import Utterance

_AT_A_TIME = 128


class Loss(NamedTuple):
    """A clip that is left out."""

    finding: Finding
    seconds: float
    remedy: str | None = None
    """If the user did not ask for that."""

    @classmethod
    def of(cls, finding: Finding, remedy: str | None = None) -> "Loss":
        """It keeps no audio."""
        clip = copy(finding.clip)
        clip.audio = Held(str(clip.audio))
        return cls(replace(finding, clip=clip), clip.learned.duration or 0.0, remedy)


Admit = Callable[[list[Utterance]], tuple[SpeechDataset, list[Loss]]]
"""The training set of those clips that are fit, and the rest."""


@dataclass
class Admission:
    """The `pool` must have inherited this object."""

    admit: Admit

    def start(self, pool: Pool, clips: list[Utterance]) -> Callable[[], tuple[SpeechDataset, list[Loss]]]:
        """Returns a function that waits for the result. Without workers, that does the work."""
        portions = [clips[first : first + _AT_A_TIME] for first in range(0, len(clips), _AT_A_TIME)] or [[]]
        futures = [self._submit(pool, portion) if pool.size else None for portion in portions]
        return partial(self._gathered, pool, portions, futures)

    def _submit(self, pool: Pool, clips: list[Utterance]) -> Future[Any]:
        return pool.submit(Admission._without_audio, self, clips, audio_seconds=40.0 * len(clips))

    def _gathered(self, pool: Pool, portions: Sequence[list[Utterance]], futures: Sequence[Any]) -> Any:
        results = [each for pair in zip(portions, futures, strict=True) for each in self._results(pool, *pair)]
        return SpeechDataset.joined([dataset for dataset, _ in results]), [x for _, lost in results for x in lost]

    def _results(self, pool: Pool, clips: list[Utterance], future: Future[Any] | None) -> list[Any]:
        if future is None:
            return [self.admit(clips)]
        if not isinstance(error := future.exception(), WorkerError):
            for clip in (result := future.result())[0].clips:
                clip.audio = clips[clip.audio].audio
            return [result]
        if len(clips) > 1:
            return [each for clip in clips for each in self._results(pool, [clip], self._submit(pool, [clip]))]
        finding = Finding(clips[0], "unreadable", str(killed_its_worker(clips[0].audio, error)))
        return [(self.admit([])[0], [Loss.of(finding)])]

    def _without_audio(self, clips: list[Utterance]) -> tuple[SpeechDataset, list[Loss]]:
        """On a worker. Each clip has, in the place of its audio, the index of one that has it."""
        (dataset, lost), places = self.admit(clips), {id(clip.audio): index for index, clip in enumerate(clips)}
        kept: list[Any] = list(map(copy, dataset.clips))
        for clip in kept:
            clip.audio = places[id(clip.audio)]
        return replace(dataset, clips=kept), lost
