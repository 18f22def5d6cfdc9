import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency
from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices as stock_mask

from optimum_gaudi.ops import compute_mask_indices
from optimum_gaudi.ops.spans import sample_span_mask

DRAWS = 1500


def same_distribution(ours, theirs):
    """A chi-square test on two samples of small integers, with rare values pooled."""
    table = np.stack([np.bincount(sample, minlength=max(ours.max(), theirs.max()) + 1) for sample in (ours, theirs)])
    common = table.sum(0) >= 20
    table = np.column_stack([table[:, common], table[:, ~common].sum(1)])
    return chi2_contingency(table[:, table.sum(0) > 0]).pvalue > 1e-4


def assert_like_stock(ours, theirs):
    assert same_distribution(ours.sum(-1), theirs.sum(-1)), "masked frames per row"
    assert same_distribution(ours.argmax(-1), theirs.argmax(-1)), "first masked frame"
    assert same_distribution(ours[:, ::-1].argmax(-1), theirs[:, ::-1].argmax(-1)), "last masked frame"


@pytest.mark.parametrize(("probability", "span", "min_masks"), [(0.05, 10, 2), (0.65, 10, 0), (0.3, 3, 1), (1.0, 7, 9)])
def test_spans_have_stocks_distribution(probability, span, min_masks):
    mask = (torch.arange(60) < torch.tensor([[60], [37], [16]])).long()
    arguments = ((3, 60), probability, span, mask, min_masks)
    ours = np.stack([compute_mask_indices(*arguments).numpy() for _ in range(DRAWS)])
    theirs = np.stack([stock_mask(*arguments) for _ in range(DRAWS)])
    for row in range(3):
        assert_like_stock(ours[:, row], theirs[:, row])


def test_a_padded_clip_is_masked_as_stock_masks_it_alone():
    draws = [sample_span_mask(torch.tensor([17]), 80, 0.05, 10, 2, fit_each_row=True) for _ in range(DRAWS)]
    theirs = np.concatenate([stock_mask((1, 17), 0.05, 10, min_masks=2) for _ in range(DRAWS)])
    assert_like_stock(torch.cat(draws).numpy()[:, :17], theirs)


def test_the_comparison_rejects_a_sampler_that_is_slightly_off():
    ours = np.concatenate([compute_mask_indices((1, 60), 0.35, 3).numpy() for _ in range(DRAWS)])
    with pytest.raises(AssertionError):
        assert_like_stock(ours, np.concatenate([stock_mask((1, 60), 0.3, 3) for _ in range(DRAWS)]))


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.floats(0, 1), st.integers(1, 40), st.integers(0, 4))
def test_padding_and_rows_shorter_than_a_span_are_never_masked(lengths, probability, span, min_masks):
    lengths = torch.tensor(lengths)
    real = torch.arange(40) < lengths[:, None]
    mask = compute_mask_indices(real.shape, probability, span, real, min_masks)
    assert not (mask & ~real).any()
    assert not mask[lengths < span].any()
    assert (mask[lengths >= span].sum(-1) >= span * min(min_masks, 1)).all()


@pytest.mark.parametrize("span", [0, 11])
def test_a_span_that_stock_refuses_is_refused(span):
    for sampler in (stock_mask, compute_mask_indices):
        with pytest.raises(ValueError, match="mask_length"):
            sampler((2, 10), 0.5, span)


def test_a_mask_over_samples_is_refused():
    with pytest.raises(ValueError, match="over frames"):
        compute_mask_indices((2, 49), 0.5, 2, torch.ones(2, 16_000))
