"""The sampler, dataset and collator that turn a bucket plan into tensors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, Sampler

from ...models.frontend import Frontend
from ..audio.blocks import LOST, TRUNCATED
from ..audio.decoders import AudioError
from ..audio.waveforms import Clip, Waveform, load, sample_count
from ..augmentation import Augmentation
from .buckets import BucketPlan, Shape, plan_buckets

FILLER = -1
"""The clip index of a row that only completes a batch."""
LABEL_PADDING = -100
_SILENCE = np.zeros(0, np.float32)


class Slot(NamedTuple):
    """One row of a batch: which clip, in which shape."""

    clip: int
    shape: Shape
    crop: float = 0.0
    """Where to cut a clip that is too long: 0 keeps its start, and 1 its end. It also seeds its augmentation."""


class Row(NamedTuple):
    slot: Slot
    features: NDArray[Any]
    samples: int
    labels: Sequence[int]
    problem: str | None = None
    """Why the clip could not be decoded. The row is then as empty as filler."""
    repairs: Sequence[str] = ()


class BucketSampler(Sampler[list[Slot]]):
    """Every clip once per epoch. All ranks take the same bucket at each step; without a `seed`, widest first."""

    def __init__(self, plan: BucketPlan, seed: int | None = None, rank: int = 0) -> None:
        self.plan, self.seed, self.rank, self.epoch = plan, seed, rank, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.plan.steps

    def __iter__(self) -> Iterator[list[Slot]]:
        random = None if self.seed is None else np.random.default_rng([self.seed, self.epoch])
        steps = []
        for bucket in self.plan.buckets:
            members = bucket.members if random is None else random.permutation(bucket.members)
            per_step = bucket.shape.rows * self.plan.replicas
            steps += [(bucket.shape, members[first : first + per_step]) for first in range(0, len(members), per_step)]
        for step in range(len(steps)) if random is None else random.permutation(len(steps)):
            shape, clips = steps[step]
            own = clips[self.rank :: self.plan.replicas].tolist()
            own += [FILLER] * (shape.rows - len(own))
            crops = [0.0] * shape.rows if random is None else random.random(shape.rows).tolist()
            yield [Slot(clip, shape, crop) for clip, crop in zip(own, crops, strict=True)]


@dataclass(frozen=True)
class SpeechDataset(Dataset[Row]):
    """Decodes a clip when its slot is asked for, so no audio is kept or cached."""

    clips: Sequence[Clip]
    frontend: Frontend
    labels: Sequence[Sequence[int]] | None = None
    max_seconds: float = math.inf
    """Longer utterances are cropped."""
    whole_only: bool = False
    """If so, an utterance that turns out to lack some of its audio counts as one that cannot be decoded."""
    augmentation: Augmentation | None = None
    seconds_per_row: float | None = None
    """Unless a plan is given its own seconds, a batch of clips longer than this gets fewer rows."""

    def __len__(self) -> int:
        return len(self.clips)

    @property
    def sampling_rate(self) -> int:
        return self.frontend.sampling_rate

    @cached_property
    def lengths(self) -> list[int]:
        """Samples per clip, known without decoding."""
        return [sample_count(self._cropped(clip, 0), self.sampling_rate) for clip in self.clips]

    @property
    def widths(self) -> list[int]:
        """The most samples that each can have once it is augmented."""
        return self.lengths if self.augmentation is None else self.augmentation.longest(self.lengths)

    def subset(self, indices: Sequence[int]) -> "SpeechDataset":
        labels = None if self.labels is None else [self.labels[index] for index in indices]
        augmentation = self.augmentation and replace(self.augmentation, suits=self.augmentation.suits[list(indices)])
        return replace(self, clips=[self.clips[index] for index in indices], labels=labels, augmentation=augmentation)

    @staticmethod
    def joined(parts: Sequence["SpeechDataset"]) -> "SpeechDataset":
        """Of some that differ only in their clips."""
        first, tables = parts[0], [part.augmentation.suits for part in parts if part.augmentation]
        return replace(
            first,
            clips=[clip for part in parts for clip in part.clips],
            labels=None if first.labels is None else [ids for part in parts for ids in part.labels or ()],
            augmentation=first.augmentation and replace(first.augmentation, suits=np.concatenate(tables)),
        )

    def frames_at(self, speed: float) -> list[int]:
        """The fewest that each clip has when it is played so fast. A header may count one sample too many."""
        return self.frontend.count_frames([math.ceil(max(length - 1, 0) / speed) for length in self.lengths])

    def plan(self, rows: int, seconds: float | None, max_buckets: int, replicas: int = 1) -> BucketPlan:
        """Batches of at most `rows` clips, if that is not 0, and of at most `seconds` of padded audio."""
        labels = None if self.labels is None else [max(len(labels), 1) for labels in self.labels]
        seconds = seconds or (self.seconds_per_row and rows * self.seconds_per_row)
        samples = None if seconds is None else max(round(seconds * self.sampling_rate), 1)
        if not self.frontend.has_fixed_window:
            plan = plan_buckets(
                self.widths, rows or None, max_buckets, label_lengths=labels, replicas=replicas, max_samples=samples
            )
            return replace(plan, real_samples=sum(self.lengths))
        # All audio fills one window, so the buckets are those of the labels.
        rows = rows or max((samples or 0) // self.frontend.window, 1)
        plan = plan_buckets(labels or [0] * len(self), rows, max_buckets, replicas=replicas)
        buckets = (replace(each, shape=Shape(rows, self.frontend.window, each.shape.samples)) for each in plan.buckets)
        return BucketPlan(tuple(buckets), sum(self.lengths), replicas)

    def __getitem__(self, slot: Slot) -> Row:
        if slot.clip == FILLER:
            return self._row(slot, _SILENCE)
        clip: Any = self._cropped(self.clips[slot.clip], slot.crop)
        try:
            waveform = load(clip, self.sampling_rate)
            if self.whole_only and (clip.is_cut_short or LOST in clip.repairs):
                raise AudioError(clip.repairs.get(LOST) or clip.repairs[TRUNCATED])
        except AudioError as error:
            return self.failed(slot, error)
        problems: list[str] = []
        if self.augmentation is not None:
            waveform, problems = self.augmentation(waveform, self.sampling_rate, slot.clip, slot.crop)
        row = self._row(slot, waveform, [] if self.labels is None else self.labels[slot.clip])
        return row._replace(repairs=(*clip.repairs.values(), *problems))

    def failed(self, slot: Slot, error: AudioError) -> Row:
        return self._row(slot, _SILENCE)._replace(problem=str(error))

    def collate(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Model inputs padded to the rows' shape, under "clips" each row's index, and any "problems" and "repairs"."""
        shape = rows[0].slot.shape
        batch: dict[str, Any] = self.frontend.collate([row.features for row in rows], shape.samples)
        batch["clips"] = torch.tensor([row.slot.clip for row in rows])
        if self.labels is not None:
            labels = np.full((shape.rows, shape.label_length), LABEL_PADDING, np.int64)
            for padded, row in zip(labels, rows, strict=True):
                padded[: len(row.labels)] = row.labels
            batch["labels"] = torch.from_numpy(labels)
        notes = {
            "problems": {row.slot.clip: row.problem for row in rows if row.problem},
            "repairs": [repair for row in rows for repair in row.repairs],
        }
        return batch | {name: note for name, note in notes.items() if note}

    def filler_batch(self, shape: Shape, waveforms: Sequence[Waveform] = ()) -> dict[str, Tensor]:
        """A batch of `shape` with none of the clips in it. `waveforms` take its first rows."""
        waveforms = [*waveforms, *[_SILENCE] * (shape.rows - len(waveforms))]
        return self.collate([self._row(Slot(FILLER, shape), waveform) for waveform in waveforms])

    def _row(self, slot: Slot, waveform: Waveform, labels: Sequence[int] = ()) -> Row:
        return Row(slot, self.frontend.features(waveform), len(waveform), labels)

    def _cropped(self, clip: Any, position: float) -> Clip:
        spare = clip.duration - self.max_seconds
        return clip.segment(position * spare, self.max_seconds) if spare > 0 else clip
