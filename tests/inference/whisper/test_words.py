from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimum_gaudi.inference.pipelines.whisper.words import entry_frames, words_of


@given(st.integers(1, 6), st.integers(1, 8), st.integers(0, 999))
def test_the_path_is_the_best_of_all(rows, frames, seed):
    affinity = np.random.default_rng(seed).normal(size=(rows, frames))

    @cache
    def paths(row, frame):
        """Each one's total, and where it enters each row."""
        if min(row, frame) < 0 or row == frame == 0:
            return [(affinity[0, 0], (0,))] * (row == frame == 0)
        above = [(total, (*entries, frame)) for total, entries in paths(row - 1, frame) + paths(row - 1, frame - 1)]
        return [(total + affinity[row, frame], entries) for total, entries in above + paths(row, frame - 1)]

    assert entry_frames(affinity) == list(max(paths(rows - 1, frames - 1))[1])


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (' He| said|,| "|don|\'t|."', [(" He", [0]), (" said,", [1]), (' "don\'t."', [4, 5])]),
        (" «| Oui| »| ?| Non", [(" « Oui » ?", [1]), (" Non", [4])]),
        ("我们|有|3|个|iPhone|。", [("我们", [0]), ("有", [1]), ("3", [2]), ("个", [3]), ("iPhone。", [4])]),
        (" ...", [(" ...", [0])]),
        (" ♪| la| (", [(" ♪ la (", [1])]),
    ],
)
def test_words_keep_their_punctuation_but_not_its_time(pieces, expected):
    pieces = pieces.split("|")
    assert words_of(range(len(pieces)), lambda ids: "".join(pieces[id] for id in ids)) == expected


@given(st.text("aé 中ก่न्,«-😀", max_size=12))
def test_no_character_is_cut_or_lost_when_tokens_are_bytes(text):
    words = words_of(text.encode(), lambda ids: bytes(ids).decode(errors="replace"))
    assert "".join(word.text for word in words).strip() == text.strip() and all(word.tokens for word in words)
