"""A stream of steps. It goes in rounds: each rank reads a buffer, all agree on its steps, and nothing is left over.

So a position is where a round began and how many of its steps are done, and resuming reads that one buffer again.
"""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...errors import UsageError
from ...workers.pool import Pool
from ..batching.buckets import Integers, Shape
from ..batching.loading import FILLER, Slot, SpeechDataset
from ..corpora.screening import Finding
from .admission import Admission, Loss
from .lanes import Source
from .reader import Reader, State
from .schedule import NO_BUCKET, batches_of, buckets_of, steps_per_bucket
from .tally import Tally

_TOO_LONG = (
    "Their shards differ from those that were sampled. Give the shards manifests with durations, or shuffle them."
)


@dataclass(frozen=True)
class Mixture:
    """What a run streams, and in which shapes."""

    sources: Sequence[Source]
    weights: Sequence[float] | None
    """Each one's share of the audio. Without them, a pass has every clip once."""
    buffer: int
    shapes: Sequence[Shape]
    batches_per_pass: float | None
    """Of all ranks together, as far as that can be told."""
    admission: Admission


@dataclass(frozen=True)
class Position:
    """All ranks have the same, but for `lanes`."""

    tally: Tally
    lanes: State
    round: int = 0
    batches: int = 0
    """Before this round."""
    passes: int = 0
    clips_before_pass: int = 0
    done: int = 0
    """Of this round's batches."""


@dataclass(frozen=True)
class Step:
    dataset: SpeechDataset
    slots: list[Slot]
    after: Position
    clips_of_pass: float
    """How many have been used, of all ranks."""
    lost: Sequence[Loss]


class _Report(NamedTuple):
    """What a rank tells the others of its buffer."""

    counts: Sequence[int]
    tally: Tally
    has_ended: bool
    unasked: str | None
    unreadable: str | None


class Stream:
    def __init__(
        self, mixture: Mixture, seed: int, rank: int, ranks: int, per_step: int, gather: Callable[[Any], list[Any]]
    ) -> None:
        """A pass has a multiple of `per_step` batches. `gather` gives every rank's value, once all have called it."""
        self._mixture, self._seed, self._rank, self._ranks = mixture, seed, rank, ranks
        self._per_step, self._gather, nothing = per_step, gather, [0.0] * len(mixture.sources)
        self._reader = Reader(mixture.sources, seed, rank, ranks)
        self.start = Position(Tally(nothing, nothing), self._reader.state)

    def resume(self, position: Position, lanes: Sequence[State]) -> None:
        """With other ranks than the `lanes` are of, the round begins again."""
        self._reader.restore(lanes)
        is_same = len(lanes) == self._ranks
        again = {} if is_same else {"done": 0, "batches": position.batches + position.done}
        self.start = replace(position, lanes=self._reader.state, **again)  # type: ignore[arg-type]

    def steps(self, pool: Pool, passes: float) -> Generator[Step, None, None]:
        """Until so many passes have ended. A thread reads each buffer while the one before is trained on."""
        position, thread = self.start, ThreadPoolExecutor(1, "stream")
        try:
            coming = thread.submit(self._read, pool, position.tally) if position.passes < passes else None
            while coming:
                dataset, buckets, lost, reports = self._agree(coming)
                batches, after = self._schedule(position, dataset, buckets, reports)
                coming = thread.submit(self._read, pool, after.tally) if after.passes < passes else None
                yield from self._each(position, after, dataset, batches, lost)
                position = after
                del dataset  # Or three buffers would be held at once.
        finally:
            self._reader.close()
            thread.shutdown(wait=False, cancel_futures=True)

    def _read(self, pool: Pool, tally: Tally) -> tuple[Any, ...]:
        mixture = self._mixture
        if mixture.weights is None:
            clips, places = self._reader.read_evenly(mixture.buffer)
        else:
            shares = tally.places_for(mixture.sources, mixture.weights, mixture.buffer, self._ranks)
            clips, places = self._reader.read_endlessly(shares)
        return mixture.admission.start(pool, clips), places, len(clips)

    def _agree(self, coming: Future[Any]) -> tuple[SpeechDataset, Integers, list[Loss], list[_Report]]:
        """An error on one rank is raised on all, so that none waits for it."""
        report: _Report | str
        try:
            admitted, places, count = coming.result()
            dataset, lost = admitted()
            buckets = self._buckets(dataset, lost)
            report = self._report(dataset, buckets, lost, places, count)
        except UsageError as error:
            report = str(error)
        reports = self._gather(report)
        for failure in (each for each in reports if isinstance(each, str)):
            raise UsageError(failure)
        return dataset, buckets, lost, reports

    def _buckets(self, dataset: SpeechDataset, lost: list[Loss]) -> Integers:
        shapes, clips = self._mixture.shapes, list[Any](dataset.clips)
        buckets = buckets_of(shapes, dataset)
        for index in np.flatnonzero(buckets == NO_BUCKET).tolist():
            limits = f"{shapes[0].samples / dataset.sampling_rate:.2f} s and {shapes[0].label_length}"
            labels = len(dataset.labels[index]) if dataset.labels else 0
            detail = f"It has {clips[index].duration:.2f} s and {labels} labels, and the widest {limits}."
            lost.append(Loss.of(Finding(clips[index], "that fit no bucket", detail), _TOO_LONG))
        return buckets

    def _report(self, dataset: Any, buckets: Integers, lost: Sequence[Loss], places: Any, count: int) -> _Report:
        seconds = {source.name: 0.0 for source in self._mixture.sources}
        for index in np.flatnonzero(buckets != NO_BUCKET).tolist():
            seconds[dataset.clips[index].corpus] += dataset.lengths[index] / dataset.sampling_rate
        unasked, unreadable = [x for x in lost if x.remedy], [x for x in lost if x.finding.problem == "unreadable"]
        return _Report(
            np.bincount(buckets[buckets != NO_BUCKET], minlength=len(self._mixture.shapes)).tolist(),
            Tally(places, list(seconds.values()), count, len(unreadable), sum(each.seconds for each in unasked)),
            self._mixture.weights is None and self._reader.has_ended,
            next((f"{each.finding.problem}. {each.remedy}" for each in unasked), None),
            next((each.finding.detail for each in unreadable), None),
        )

    def _schedule(
        self, position: Position, dataset: SpeechDataset, buckets: Integers, reports: Sequence[_Report]
    ) -> tuple[list[tuple[Shape, list[int]]], Position]:
        """The round's batches, and where the next begins."""
        mixture, (counts, tallies, ended, *causes) = self._mixture, zip(*reports, strict=True)
        tally, (unasked, unreadable) = sum(tallies, position.tally), (next(filter(None, x), None) for x in causes)
        tally.check(mixture.sources, unasked, unreadable, all(ended))
        steps = steps_per_bucket(mixture.shapes, counts)
        batches = batches_of(mixture.shapes, steps, buckets, dataset.widths, [self._seed, position.round])
        while not batches or (all(ended) and (position.batches + len(batches)) % self._per_step):
            batches.append((mixture.shapes[-1], []))
        after = replace(
            position, tally=tally, round=position.round + 1, batches=position.batches + len(batches), done=0
        )
        if all(ended):
            after = replace(after, passes=position.passes + 1, clips_before_pass=tally.clips)
            self._reader.begin(after.passes)
        return batches, replace(after, lanes=self._reader.state)

    def _each(
        self, position: Position, after: Position, dataset: SpeechDataset, batches: Sequence[Any], lost: Sequence[Loss]
    ) -> Generator[Step, None, None]:
        draws = np.random.default_rng([self._seed, position.round, 2, self._rank]).random(len(dataset)).tolist()
        for number, (shape, members) in list(enumerate(batches, 1))[position.done :]:
            slots = [Slot(row, shape, draws[member]) for row, member in enumerate(members)]
            slots += [Slot(FILLER, shape)] * (shape.rows - len(members))
            reached = after if number == len(batches) else replace(position, done=number)
            clips = position.tally.clips + (after.tally.clips - position.tally.clips) * number / len(batches)
            told = lost if number == 1 else ()
            yield Step(dataset.subset(members), slots, reached, clips - reached.clips_before_pass, told)
