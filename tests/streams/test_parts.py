"""Dealing shards to ranks, scheduling a buffer, and holding out."""

from collections import Counter
from threading import Event

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimum_gaudi.data.batching.buckets import Shape
from optimum_gaudi.data.corpora.holdout import Holdout
from optimum_gaudi.data.streams.lanes import Lane, Piece, Source, deal
from optimum_gaudi.data.streams.reader import Reader
from optimum_gaudi.data.streams.schedule import batches_of, steps_per_bucket
from optimum_gaudi.data.streams.shards import ListShard
from optimum_gaudi.data.utterance import Utterance


def source_of(sizes, guesses):
    shards = [
        ListShard("", [Utterance(f"{n} {i}", "") for i in range(size)].copy, None, None) for n, size in enumerate(sizes)
    ]
    for shard, guess in zip(shards, guesses or [None] * len(sizes), strict=True):
        shard.guess = guess
    return Source("a", shards, bool, guesses and sum(guesses), 1.0, False)


def all_of(source):
    return sorted(clip.id for shard in source.shards for clip in shard.listed())


def dealt(source, ranks):
    shares = (deal(source, list(map(Piece, range(len(source.shards)))), rank, ranks) for rank in range(ranks))
    return [[x.id for lane in lanes for x in Lane(source, lane, Event()).take(np.inf)[0]] for lanes in shares]


SHARDS = st.lists(st.tuples(st.integers(0, 60), st.floats(0, 90)), min_size=1, max_size=20)


@given(SHARDS, st.integers(1, 9), st.booleans())
def test_each_clip_goes_to_one_rank_however_wrong_the_guesses_are(shards, ranks, has_guesses):
    sizes, guesses = zip(*shards, strict=True)
    source = source_of(sizes, guesses if has_guesses else None)
    assert sorted(id for share in dealt(source, ranks) for id in share) == all_of(source)


@pytest.mark.parametrize("sizes", [[800], [1, 700, 3, 96], [10] * 80])
def test_ranks_get_equally_many_however_uneven_the_shards_are(sizes):
    assert list(map(len, dealt(source_of(sizes, sizes), 8))) == [100] * 8


@given(SHARDS, st.integers(1, 4), st.integers(1, 4), st.integers(0, 50), st.booleans())
def test_what_is_left_of_a_pass_can_be_read_by_other_ranks(shards, before, after, places, has_guesses):
    sizes, guesses = zip(*shards, strict=True)
    source = source_of(sizes, guesses if has_guesses else None)
    readers = [Reader([source], 1, rank, before) for rank in range(before)]
    found = [clip.id for reader in readers for clip in reader.read_evenly(places)[0]]
    for rank in range(after):
        (reader := Reader([source], 1, rank, after)).restore([each.state for each in readers])
        found += [clip.id for clip in reader.read_evenly(10_000)[0]]
    assert sorted(found) == all_of(source)


@given(st.lists(st.lists(st.integers(0, 30), max_size=80), min_size=1, max_size=4))
def test_all_ranks_take_the_same_shapes_and_each_clip_one_that_it_fits(widths):
    shapes = [Shape(2, 30), Shape(3, 20), Shape(7, 10)]
    buckets = [np.array([sum(width <= shape.samples for shape in shapes) - 1 for width in own], int) for own in widths]
    steps = steps_per_bucket(shapes, [np.bincount(own, minlength=3) for own in buckets])
    ranks = [batches_of(shapes, steps, *pair, [1, 2]) for pair in zip(buckets, widths, strict=True)]
    for own, batches in zip(widths, ranks, strict=True):
        assert [shape for shape, _ in batches] == [shape for shape, _ in ranks[0]]
        assert sorted(index for _, members in batches for index in members) == list(range(len(own)))
        assert all(len(some) <= x.rows and all(own[i] <= x.samples for i in some) for x, some in batches)
    assert sum(shape.rows for shape, _ in ranks[0]) < max(map(len, widths)) + 7


@pytest.mark.parametrize(
    ("groups", "fields"),
    [
        ("speakers", lambda n: {"speaker": f"s{n % 50}", "recording": f"r{n % 7}"}),
        ("recordings", lambda n: {"speaker": "one", "recording": f"r{n % 50}"}),
        ("recordings", lambda n: {"audio": f"/a/{n % 50}.wav", "offset": float(n)}),
        ("clips", lambda n: {}),
    ],
)
def test_whole_groups_are_held_out_whatever_the_order(groups, fields):
    clips = [Utterance(**{"id": str(n), "audio": f"{n}.wav"} | fields(n)) for n in range(1000)]
    holdout = Holdout.of(clips, 0.1)
    held = [int(clip.id) for clip in clips if holdout(clip)]
    assert (holdout.groups, len(held), Holdout.of(clips[::-1], 0.1)) == (groups, 100, holdout)
    assert groups == "clips" or set(Counter(n % 50 for n in held).values()) == {20}


def test_a_speaker_who_is_most_of_the_corpus_stays_and_one_clip_cannot_be_divided():
    for name in "abcdefgh":
        clips = [Utterance(str(n), "", speaker=name if n < 90 else f"s{n}") for n in range(100)]
        assert sum(map(Holdout.of(clips, 0.05), clips)) == 5
    assert Holdout.of(clips[:1], 0.5) is None
