from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import Wav2Vec2FeatureExtractor

from optimum_gaudi.data.audio.waveforms import ArrayClip
from optimum_gaudi.data.batching.buckets import plan_buckets, round_up_to_ladder
from optimum_gaudi.data.batching.loader import BucketLoader
from optimum_gaudi.data.batching.loading import FILLER, BucketSampler, SpeechDataset
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions
from optimum_gaudi.models.frontend import Frontend

clip_lengths = st.lists(st.integers(0, 1000), min_size=1, max_size=40)


def padded_total(plan):
    return sum(slot.shape.samples for batch in BucketSampler(plan) for slot in batch)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=12), st.integers(1, 3), st.integers(1, 4))
def test_no_other_edges_pad_less(lengths, rows, buckets):
    """The oracle tries every cut between clips, and fills each bucket's last batch."""
    ordered = sorted(lengths, reverse=True)
    best = min(
        sum(ordered[a] * rows * -(-(b - a) // rows) for a, b in pairwise([0, *cuts, len(ordered)]))
        for count in range(buckets)
        for cuts in combinations(range(1, len(ordered)), count)
    )
    plan = plan_buckets(lengths, rows, buckets)
    assert padded_total(plan) == best
    assert plan.padding == pytest.approx(1 - sum(lengths) / best)


@given(clip_lengths, st.integers(1, 5), st.integers(1, 8), st.integers(1, 3), st.integers(0, 3))
def test_each_clip_comes_once_in_a_shape_that_fits_it_and_ranks_agree(lengths, rows, buckets, ranks, seed):
    labels = [length % 17 for length in lengths]
    plan = plan_buckets(lengths, rows, buckets, label_lengths=labels, replicas=ranks)
    epochs = [list(BucketSampler(plan, seed, rank)) for rank in range(ranks)]
    slots = [slot for epoch in epochs for batch in epoch for slot in batch if slot.clip != FILLER]
    assert sorted(slot.clip for slot in slots) == list(range(len(lengths)))
    assert all(lengths[clip] <= shape.samples and labels[clip] <= shape.label_length for clip, shape, _ in slots)
    assert len({slot.shape for slot in slots}) <= buckets
    assert {len(epoch) for epoch in epochs} == {plan.steps} == {-(-len(lengths) // (rows * ranks))}
    for step in zip(*epochs, strict=True):
        assert len({slot.shape for batch in step for slot in batch}) == 1
        assert {len(batch) for batch in step} == {rows}


def test_the_order_depends_on_seed_and_epoch_alone():
    plan = plan_buckets(list(range(100)), 4, 3)

    def order(seed, epoch):
        sampler = BucketSampler(plan, seed)
        sampler.set_epoch(epoch)
        return list(sampler)

    assert order(0, 1) == order(0, 1)
    assert order(0, 0) != order(0, 1) != order(1, 1)


@given(st.lists(st.integers(0, 999), min_size=1), st.sampled_from([None, 3]), st.integers(1, 3000), st.integers(1, 3))
def test_an_audio_budget_bounds_every_batch_and_keeps_every_clip(lengths, rows, budget, replicas):
    plan = plan_buckets(lengths, rows, 4, replicas=replicas, max_samples=budget)
    assert sorted(clip for bucket in plan.buckets for clip in bucket.members) == list(range(len(lengths)))
    assert len(plan.buckets) <= 4
    for bucket in plan.buckets:
        assert bucket.shape.samples == max(lengths[clip] for clip in bucket.members)
        assert bucket.shape.rows == 1 or bucket.shape.rows * bucket.shape.samples <= budget
        assert bucket.shape.rows <= (rows or len(lengths))
    assert all(len(bucket.members) % (bucket.shape.rows * replicas) == 0 for bucket in plan.buckets[:-1])


def test_the_ladder_has_few_rungs_and_wastes_at_most_a_quarter():
    sizes = range(16_000, 560_000, 37)
    assert all(size <= round_up_to_ladder(size, 16_000) <= 1.25 * size for size in sizes)
    assert len({round_up_to_ladder(size, 16_000) for size in sizes}) == 22


def test_a_batch_is_normalised_per_clip_and_completed_with_filler():
    clips = [ArrayClip.from_array("clip", 5 + 3 * np.random.randn(n), 16_000) for n in (500, 900)]
    dataset = SpeechDataset(clips, Frontend(extractor=Wav2Vec2FeatureExtractor()), [[4], [5, 6]])
    (batch,) = BucketLoader(dataset, BucketSampler(plan_buckets(dataset.lengths, 3, 1, label_lengths=[1, 2])))
    assert batch["clips"].tolist() == [1, 0, FILLER]
    assert batch["attention_mask"].sum(-1).tolist() == [900, 500, 0]
    assert batch["labels"].tolist() == [[5, 6], [4, -100], [-100, -100]]
    short = batch["input_values"][1]
    assert (short[:500].mean(), short[:500].std(correction=0)) == pytest.approx((0, 1), abs=1e-5)
    assert not short[500:].any()


def test_eight_buckets_pad_librispeech_by_at_most_15_percent(speech):
    clips = [clip for clip in Corpus.open(speech / "librispeech-mp3", ReadOptions()).select() if clip.duration <= 20]
    lengths = SpeechDataset(clips, Frontend(extractor=Wav2Vec2FeatureExtractor())).lengths
    assert len(clips) > 350
    assert 1 - sum(lengths) / padded_total(plan_buckets(lengths, 4, 8)) <= 0.15
