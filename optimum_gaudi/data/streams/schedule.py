"""The fixed shapes of a stream, and the steps that a buffer's clips make in them."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ..batching.buckets import Integers, Shape
from ..batching.loading import SpeechDataset

_LONGER, _MORE_LABELS, _SPARE_SAMPLES = 1.5, 1.2, 1600
NO_BUCKET = -1


def with_room(
    shapes: Sequence[Shape], most_samples: int, most_labels: float, has_spare: bool, is_whole: bool
) -> list[Shape]:
    """Those that were planned on a sample, for the clips that it lacks. A spare one is wider, with as much audio."""

    def grown(shape: Shape, samples: int, labels: float) -> Shape:
        length = shape.label_length and min(math.ceil(shape.label_length * labels), most_labels)
        return Shape(shape.rows, max(min(samples, most_samples), shape.samples), int(length))

    more = 1 if is_whole else _MORE_LABELS
    # A header may give a little more than the manifest did.
    shapes = [grown(x, x.samples + _SPARE_SAMPLES * (x is shapes[0]), more) for x in shapes]
    spare = grown(widest := shapes[0], math.ceil(widest.samples * _LONGER), _LONGER)
    spare = spare._replace(rows=max(widest.rows * widest.samples // spare.samples, 1))
    return list(dict.fromkeys([spare] * has_spare + shapes))


def nested(shapes: Sequence[Shape]) -> list[Shape]:
    """Widest first, and each with room for all that the next one holds."""
    lengths = accumulate((shape.label_length for shape in reversed(shapes)), max)
    return [shape._replace(label_length=length) for shape, length in zip(reversed(shapes), lengths, strict=True)][::-1]


def buckets_of(shapes: Sequence[Shape], dataset: SpeechDataset) -> Integers:
    """For each clip, the last of the `shapes` that it fits, or NO_BUCKET."""
    _, samples, lengths = np.array(shapes).T
    widths = np.array(dataset.widths) * (not dataset.frontend.has_fixed_window)
    labels = np.array([0] * len(dataset) if dataset.labels is None else list(map(len, dataset.labels)))
    return ((widths[:, None] <= samples) & (labels[:, None] <= lengths)).sum(1) - 1


def steps_per_bucket(shapes: Sequence[Shape], counts: Sequence[Sequence[int]]) -> list[int]:
    """For ranks that have so many clips of each bucket. Shorter clips fill the rows that a bucket has left."""
    steps, room = [], 0
    for shape, needed in zip(shapes, np.cumsum(counts, 1).max(0).tolist(), strict=True):
        steps.append(max(math.ceil((needed - room) / shape.rows), 0))
        room += steps[-1] * shape.rows
    return steps


def batches_of(
    shapes: Sequence[Shape], steps: Sequence[int], buckets: Integers, widths: Sequence[int], seed: Sequence[int]
) -> list[tuple[Shape, list[int]]]:
    """One rank's, each with its clips. Ranks with the same `steps` and `seed` have the same shapes in turn."""
    order, batches = np.lexsort([-np.array(widths), buckets]), list[tuple[Shape, list[int]]]()
    order, random = order[buckets[order] != NO_BUCKET], np.random.default_rng([*seed, 0])
    for shape, count in zip(shapes, steps, strict=True):
        own, order = order[: count * shape.rows], order[count * shape.rows :]
        batches += ((shape, each.tolist()) for each in np.array_split(random.permutation(own), count or 1) if count)
    return [batches[index] for index in np.random.default_rng([*seed, 1]).permutation(len(batches))]
