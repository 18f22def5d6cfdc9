import torch
from hypothesis import given
from hypothesis import strategies as st

from optimum_gaudi.training.batches.padding import BatchPadder

from ..helpers import model_pair


def batch_of(rows, samples, tokens):
    return {"input_values": torch.ones(rows, samples), "labels": torch.ones(rows, tokens, dtype=torch.int64)}


def shapes(batch):
    return (*batch["input_values"].shape, batch["labels"].shape[1])


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 70_000), st.integers(0, 200)), min_size=1, max_size=5))
def test_what_is_added_is_masked_and_what_was_there_is_kept(sizes):
    pad = BatchPadder(4, model_pair()[1])
    for rows, samples, tokens in sizes:
        padded = pad(batch_of(rows, samples, tokens))
        assert len(padded["input_values"]) == 4
        assert torch.equal(padded["attention_mask"], padded["input_values"] == 1)
        assert padded["attention_mask"][:rows, :samples].sum() == padded["attention_mask"].sum() == rows * samples
        assert (padded["labels"][:rows, :tokens] == 1).sum() == (padded["labels"] != -100).sum() == rows * tokens


def test_speech_of_up_to_20_s_needs_at_most_11_shapes():
    pad = BatchPadder(1, model_pair()[1])
    assert len({shapes(pad(batch_of(1, n, n // 800))) for n in range(320_000, 0, -1009)}) <= 11


def test_a_collator_with_one_shape_keeps_it():
    pad = BatchPadder(4, model_pair()[1])
    assert {shapes(pad(batch_of(rows, 320_000, 500))) for rows in (4, 4, 3)} == {(4, 320_000, 500)}


def test_audio_is_not_widened_for_a_model_that_padding_would_change():
    pad = BatchPadder(2, model_pair(exact_padding=False)[1])
    assert [shapes(pad(batch_of(1, n, 3)))[:2] for n in (5000, 4000, 17_000)] == [(2, 5000), (2, 4000), (2, 17_000)]
