"""The loader of planned batches, which host workers make ahead of the steps."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from ...workers.pool import Pool, WorkerError
from ..audio.waveforms import name_of
from ..hosts import host_pool, killed_its_worker
from .loading import BucketSampler, Row, Slot, SpeechDataset

Batch = dict[str, Any]
Step = TypeVar("Step")
_FEWEST_STEPS_EACH = 4  # Or a worker would not pay for its start.


class BucketLoader(DataLoader[Any]):
    """Its sampler gives each step's batch as a promise, and its dataset redeems that.

    To resume in mid-epoch, accelerate builds a plain loader of those two, and drops the first promises. So that
    loader has the workers too, and reads nothing that it skips.
    """

    def __init__(self, dataset: SpeechDataset, sampler: BucketSampler, workers: int = 0, **options: Any) -> None:
        self.speech, self.plan, self.set_epoch = dataset, sampler.plan, sampler.set_epoch
        self.feed = Feed(dataset, sampler, workers)
        # A generator of its own, or starting an epoch would advance the one that drives dropout.
        super().__init__(
            _Redeemer(len(dataset)), batch_sampler=self.feed, collate_fn=dict, generator=torch.Generator(), **options
        )


class _Redeemer(Dataset[Any]):
    def __init__(self, clips: int) -> None:
        self._clips = clips

    def __len__(self) -> int:
        return self._clips

    def __getitems__(self, promise: Callable[[], Batch]) -> Batch:
        return promise()


class Feed(Sampler[Any]):
    """Its workers last from an epoch's first batch to its last, or until `close`."""

    def __init__(self, dataset: SpeechDataset, sampler: BucketSampler, workers: int) -> None:
        self._dataset, self._sampler, self._workers, self.set_epoch = dataset, sampler, workers, sampler.set_epoch
        self._stack, self.waited = ExitStack(), 0.0
        """The seconds for which the steps have waited for their batches."""

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Callable[[], Batch]]:
        steps, started = list(self._sampler), list[Iterator[Batch]]()

        def redeem(step: int) -> Batch:
            asked = time.perf_counter()
            if not started:
                started.append(self._stack.enter_context(closing(self._batches(steps[step:]))))
            batch = next(started[0])
            if step == len(steps) - 1:
                self.close()
            self.waited += time.perf_counter() - asked
            return batch

        return (partial(redeem, step) for step in range(len(steps)))

    def close(self) -> None:
        self._stack.close()

    def _batches(self, steps: Sequence[Sequence[Slot]]) -> Any:
        dataset = self._dataset
        with closing(host_pool(min(self._workers, math.ceil(len(steps) / _FEWEST_STEPS_EACH)), [dataset])) as pool:
            yield from (batch for _, batch in made(pool, steps, lambda slots: (dataset, slots)))


def made(
    pool: Pool, steps: Iterable[Step], parts_of: Callable[[Step], Any], ahead: int | None = None
) -> Iterator[tuple[Step, Batch]]:
    """Each step with its batch, of the dataset and the slots that are its parts. So many are begun `ahead`."""

    def submit(step: Step) -> Future[Any]:
        dataset, slots = parts_of(step)
        seconds = len(slots) * slots[0].shape.samples / dataset.sampling_rate
        return pool.submit(_arrays, dataset, slots, shares=True, audio_seconds=seconds)

    for step, future in pool.in_order(submit, steps, ahead):
        if isinstance(future.exception(), WorkerError):
            dataset, slots = parts_of(step)
            yield step, dataset.collate([_alone(pool, dataset, slot) for slot in slots])
        else:
            tensors, notes = future.result()
            yield step, {name: torch.from_numpy(array) for name, array in tensors.items()} | notes


def _alone(pool: Pool, dataset: SpeechDataset, slot: Slot) -> Row:
    future = pool.submit(dataset.__getitem__, slot, audio_seconds=slot.shape.samples / dataset.sampling_rate)
    if isinstance(error := future.exception(), WorkerError):
        return dataset.failed(slot, killed_its_worker(name_of(dataset.clips[slot.clip]), error))
    return future.result()


def _arrays(dataset: SpeechDataset, slots: Sequence[Slot]) -> tuple[Batch, Batch]:
    """A batch's tensors as NumPy's arrays, which cross in shared memory, and the rest of it."""
    batch = dataset.collate([dataset[slot] for slot in slots])
    arrays = {name: batch.pop(name).numpy() for name in list(batch) if isinstance(batch[name], Tensor)}
    return arrays, batch
