"""Choosing the few batch shapes that waste the least on padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

# The search is quadratic in the number of candidate widths. At this many, a width is within 0.1% of the longest
# clip of its ideal.
_CANDIDATE_WIDTHS = 1024


class Shape(NamedTuple):
    """The tensor sizes of one device's batch."""

    rows: int
    samples: int
    label_length: int = 0


@dataclass(frozen=True)
class Bucket:
    shape: Shape
    members: Integers
    """Indices of its clips, longest first."""


@dataclass(frozen=True)
class BucketPlan:
    buckets: tuple[Bucket, ...]
    """Widest first."""
    real_samples: int
    replicas: int = 1
    """Devices that each take one batch of the same bucket at every step."""

    def steps_in(self, bucket: Bucket) -> int:
        return -(-len(bucket.members) // (bucket.shape.rows * self.replicas))

    @property
    def steps(self) -> int:
        return sum(self.steps_in(bucket) for bucket in self.buckets)

    @property
    def shapes(self) -> list[Shape]:
        return list(dict.fromkeys(bucket.shape for bucket in self.buckets))

    @property
    def padding(self) -> float:
        """The share of all samples in the batches that is padding, filler rows included."""
        total = sum(self.steps_in(b) * self.replicas * b.shape.rows * b.shape.samples for b in self.buckets)
        return 1 - self.real_samples / total if total else 0.0

    def describe(self, sampling_rate: int) -> str:
        clips, minutes = sum(len(bucket.members) for bucket in self.buckets), self.real_samples / sampling_rate / 60
        shapes = ", ".join(f"{shape.rows} x {shape.samples / sampling_rate:.1f} s" for shape in reversed(self.shapes))
        if len({shape.samples for shape in self.shapes}) == 1 < len(self.shapes):
            lengths = ", ".join(str(shape.label_length) for shape in reversed(self.shapes))
            shapes = f"{shapes.partition(',')[0]} with {lengths} tokens"
        return f"{clips} clips, {minutes:.1f} min, in buckets of {shapes}; {self.padding:.1%} padding."


def plan_buckets(
    lengths: Sequence[int],
    rows: int | None,
    max_buckets: int,
    *,
    label_lengths: Sequence[int] | None = None,
    replicas: int = 1,
    max_samples: int | None = None,
) -> BucketPlan:
    """Split clips of `lengths` samples into at most `max_buckets` shapes.

    A shape has `rows` rows, or as many as keep it within `max_samples`, and at least one. Buckets are cut
    between whole batches of the sorted clips, so none has leftovers but the narrowest, where filler rows
    cost least.
    """
    if (rows or max_samples or 0) < 1 or max_buckets < 1:
        raise ValueError(f"A plan needs at least one row and one bucket, not {rows} and {max_buckets}.")
    order = np.argsort(-np.asarray(lengths, dtype=np.int64), kind="stable")
    sorted_widths = np.asarray(lengths, dtype=np.int64)[order]
    labels = np.zeros_like(order) if label_lengths is None else np.asarray(label_lengths)

    def rows_at(position: int) -> int:
        if max_samples is None:
            return rows or 1
        fitting = max(max_samples // max(int(sorted_widths[position]), 1), 1)
        return min(fitting, rows or -(-(len(order) - position) // replicas))

    # Where the rows vary with the width, cuts are chosen between clips and then moved on to a whole step.
    stride = rows * replicas if rows and len(order) and rows_at(0) == rows else 1
    buckets, first = [], 0
    for cut in _best_cuts(sorted_widths[::stride], max_buckets)[1:]:
        if first < min(cut * stride, len(order)):
            per_step = rows_at(first) * replicas
            members = order[first : first + -(-(cut * stride - first) // per_step) * per_step]
            buckets.append(
                Bucket(Shape(rows_at(first), int(sorted_widths[first]), int(labels[members].max())), members)
            )
            first += len(members)
    return BucketPlan(tuple(buckets), sum(lengths), replicas)


def round_up_to_ladder(size: int, smallest: int, rungs: int = 4) -> int:
    """The next of a few sizes: `rungs` even steps per doubling. With 4, `smallest` times 1, 1.25, ..., 2, 2.5, ..."""
    octave = smallest
    while 2 * octave < size:
        octave *= 2
    rung = max(octave // rungs, 1)
    return max(octave, -(-size // rung) * rung)


def _best_cuts(widths: Integers, max_buckets: int) -> list[int]:
    """Boundaries `0 < ... < len(widths)` that minimise the padded total, for `widths` in descending order."""
    if len(widths) == 0:
        return []
    coarse = widths // (widths[0] // _CANDIDATE_WIDTHS + 1)
    cuts = np.append(np.flatnonzero(np.diff(coarse, prepend=-1)), len(widths))
    # cost[i, j]: one bucket from cut i to cut j.
    spans = cuts[None, :] - cuts[:-1, None]
    cost = np.where(spans >= 0, spans * widths[cuts[:-1], None].astype(np.float64), np.inf)

    best, choices = cost[0], []
    for _ in range(min(max_buckets, len(cuts) - 1) - 1):
        totals = best[:-1, None] + cost
        choices.append(totals.argmin(axis=0))
        best = totals.min(axis=0)

    chosen = [len(cuts) - 1]
    for choice in reversed(choices):
        chosen.append(int(choice[chosen[-1]]))
    return [int(cuts[index]) for index in sorted({0, *chosen})]
