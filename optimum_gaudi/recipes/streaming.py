"""A recipe's rules for clips, applied while they stream; and the shapes that its sample calls for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ..data.batching.buckets import BucketPlan, Shape
from ..data.batching.loading import SpeechDataset
from ..data.corpora.leaks import LeakGuard
from ..data.corpora.screening import Finding, misstated, unfit, unreadable, without
from ..data.streams.admission import Admission, Loss
from ..data.streams.lanes import Source
from ..data.streams.schedule import buckets_of, nested, with_room
from ..data.streams.stream import Mixture
from ..data.utterance import Utterance
from ..errors import UsageError
from ..log import logger
from ..training.batches.planned import DEFAULT_BUCKETS, plan_dataset
from .clips import Clips
from .selection import cut_short

# Steps beyond the guess would have a learning rate of 0, so it errs on the high side.
_MARGIN = 1.03


@dataclass
class _Portion(Clips):
    """A few of a stream's clips. Whether too many are left out is judged for the whole stream."""

    lost: list[Loss] = field(default_factory=list)

    def leave_out(self, findings: Iterable[Finding], *, of_evaluation_too: bool = False) -> None:
        self.leave_out_unasked(findings, None)

    def leave_out_unasked(self, findings: Iterable[Finding], remedy: Any, *, of_evaluation_too: bool = False) -> None:
        findings = list(findings)
        self.train = without(self.train, findings)
        self.lost += (Loss.of(finding, remedy) for finding in findings)


def mixture_of(recipe: Any, clips: Clips, dataset: SpeechDataset) -> Mixture | None:
    """None for a run whose batches can all be planned. `dataset` is the training set of `clips`."""
    data, by_corpus = recipe.data_args, defaultdict[Any, list[Utterance]](list)
    weights = data.dataset_weights if len(data.sources) > 1 else None
    if not (clips.samples or weights):
        return None
    for clip in clips.train:
        by_corpus[clip.corpus].append(clip)
    sources, drawn, measured = list[Source](), list[Utterance](), list[Utterance]()
    for name, corpus in recipe.corpora.items():
        if not (own := by_corpus[name]):
            raise UsageError(f"No clip of {corpus.name} is left to train on. Change the limits, or leave it out.")
        sample = corpus.sampled(own)
        seconds = sum(min(clip.duration, dataset.max_seconds) for clip in sample)
        sources.append(
            corpus.source(name, clips.samples[name], seconds) if corpus.is_streamed else Source.of_list(name, own)
        )
        drawn += sample
        measured += corpus.with_lengths(own) if corpus.is_streamed else own
    labels = dict(zip(map(id, measured), recipe.label(measured), strict=True))

    def training_set(some: Sequence[Utterance]) -> SpeechDataset:
        return recipe.training_set(list(some), [labels[id(clip)] for clip in some])

    shapes = _shapes(recipe, training_set(measured), all(source.is_known for source in sources))
    parts = {name: training_set([clip for clip in drawn if clip.corpus == name]) for name in recipe.corpora}
    shares = weights and (np.divide(weights, sum(weights))).tolist()
    batches = _batches_per_pass(sources, parts, shares, shapes, data.shuffle_buffer_size, recipe.args.world_size)
    screened = {source.name for source in sources if source.is_screened}
    admission = Admission(partial(_admit, recipe, LeakGuard(clips.held_out), screened))
    _describe(sources, shapes, dataset.sampling_rate)
    return Mixture(sources, shares, data.shuffle_buffer_size, shapes, batches, admission)


def _admit(
    recipe: Any, guard: LeakGuard, screened: set[str], clips: list[Utterance]
) -> tuple[SpeechDataset, list[Loss]]:
    part, needs = _Portion(clips, []), recipe.options.needs
    part.leave_out(unreadable(part.train, 0))
    part.leave_out(unfit(part.train, needs))
    part.leave_out(cut_short(part.train) if needs == "text" else ())
    if 2 * len(found := list(misstated(part.train))) <= len(part.train):  # Else they are in another unit.
        part.leave_out(found)
    part.leave_out(guard([clip for clip in part.train if clip.corpus not in screened]))
    recipe.limit(part)
    recipe.leave_out_unspelled(part)
    labels = dict(zip(map(id, part.train), recipe.label(part.train), strict=True))
    recipe.leave_out_misfits(part, labels)
    return recipe.training_set(part.train, [labels[id(clip)] for clip in part.train]), part.lost


def _shapes(recipe: Any, sample: SpeechDataset, is_whole: bool) -> list[Shape]:
    """They do not depend on the number of ranks, which may change when the run is resumed."""
    has_spare = not is_whole and (recipe.args.max_graphs or DEFAULT_BUCKETS) > 1
    plan: BucketPlan = plan_dataset(sample, recipe.args, True, ranks=1, spare=has_spare)
    slowest = min([1, *(sample.augmentation.speeds if sample.augmentation else ())])
    most = math.ceil(recipe.longest_seconds() * sample.sampling_rate / slowest) + 1
    most = sample.frontend.window if sample.frontend.has_fixed_window else most
    return with_room(nested(plan.shapes), most, recipe.most_labels(), has_spare, is_whole)


def _batches_per_pass(
    sources: Sequence[Source],
    samples: Mapping[str, SpeechDataset],
    weights: Sequence[float] | None,
    shapes: Sequence[Shape],
    buffer: int,
    ranks: int,
) -> float | None:
    """With `weights`, a pass has as much audio as all corpora together."""
    if any(source.count is None for source in sources):
        return None
    seconds = [(source.count or 0) * source.seconds_per_clip for source in sources]
    wanted, batches = np.multiply(weights, sum(seconds)) if weights else seconds, 0.0
    for source, own in zip(sources, wanted, strict=True):
        sample = samples[source.name]
        rows = np.array([shape.rows for shape in shapes])[buckets_of(shapes, sample).clip(0)]
        batches += (1 / rows).sum() * own * sample.sampling_rate / max(sum(sample.lengths), 1)
    rounds = math.ceil(sum(source.count or 0 for source in sources) / buffer / ranks)
    is_exact = weights or all(source.is_known for source in sources)
    return batches * (1 if is_exact else _MARGIN) + (0 if weights else rounds * ranks * (1 if ranks > 1 else 0.5))


def _describe(sources: Sequence[Source], shapes: Sequence[Shape], rate: int) -> None:
    for each in sources:
        size = f"about {each.count:,.0f} clips, {each.count * each.seconds_per_clip / 3600:.3g} h" if each.count else ""
        logger.info("Training on %s: %d shards, %s.", each.name, len(each.shards), size or "of an unknown size")
    buckets = (f"{x.rows} x {x.samples / rate:.1f} s with {x.label_length} labels" for x in reversed(shapes))
    logger.info("Training: streamed, in buckets of %s.", ", ".join(buckets))
