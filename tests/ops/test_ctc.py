import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from optimum_gaudi.ops import ctc_loss

from ..helpers import assert_close

FRAMES, CLASSES = 9, 4
# Few classes and few frames, so that repeats, empty targets and unalignable rows are all common.
rows = st.lists(st.tuples(st.integers(1, FRAMES), st.lists(st.integers(-1, CLASSES - 1), max_size=6)), min_size=1)


def padded(label_rows):
    width = max(map(len, label_rows))
    return torch.tensor(
        [[-100 if id < 0 else id for id in row] + [-100] * (width - len(row)) for row in label_rows]
    ).long()


def torch_loss(logits, labels, lengths, blank, **options):
    is_token = (labels >= 0) & (labels != blank)
    log_probs = logits.log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(log_probs, labels[is_token], lengths, is_token.sum(-1), blank, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("zero_infinity", [False, True])
@given(rows=rows, blank=st.sampled_from([0, CLASSES - 1]))
def test_loss_and_gradient_equal_torchs(reduction, zero_infinity, rows, blank):
    lengths, labels = torch.tensor([row[0] for row in rows]), padded([row[1] for row in rows])
    logits = torch.randn(len(rows), FRAMES, CLASSES, requires_grad=True)
    loss = ctc_loss(logits, labels, lengths, blank=blank, reduction=reduction, zero_infinity=zero_infinity)
    assert_close(loss, torch_loss(logits, labels, lengths, blank, reduction=reduction, zero_infinity=zero_infinity))
    # Where torch's gradient would be NaN, ours is that of zero_infinity.
    finite = torch_loss(logits, labels, lengths, blank, reduction=reduction, zero_infinity=True)
    assert_close(torch.autograd.grad(loss.sum(), logits), torch.autograd.grad(finite.sum(), logits))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_rows_without_frames_change_nothing_even_if_their_logits_are_nan(reduction):
    logits = torch.randn(3, FRAMES, CLASSES)
    logits[1:] = torch.nan
    logits.requires_grad_()
    labels, lengths = padded([[1, 2], [], [3]]), torch.tensor([7, 0, 0])
    loss = ctc_loss(logits, labels, lengths, reduction=reduction)
    alone = torch_loss(logits[:1], labels[:1], lengths[:1], 0, reduction=reduction)
    assert_close(loss, alone)
    assert_close(torch.autograd.grad(loss, logits), torch.autograd.grad(alone, logits))


def test_a_batch_of_filler_has_loss_zero():
    assert ctc_loss(torch.randn(2, FRAMES, CLASSES), padded([[1], []]), torch.tensor([0, 0])) == 0


def test_bf16_logits_are_scored_in_fp32():
    logits, labels = torch.randn(1, FRAMES, CLASSES).bfloat16(), padded([[1, 2]])
    with torch.autocast("cpu", torch.bfloat16):
        loss = ctc_loss(logits, labels)
    assert_close(loss, torch_loss(logits.float(), labels, torch.tensor([FRAMES]), 0), 1e-6)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([[1, CLASSES]], {}, "Label id 4 is outside"),
        ([1, 2], {}, "padded with -100"),
        ([[1]], {"reduction": "max"}, "reduction"),
        ([[1]], {"blank": CLASSES}, "blank"),
    ],
)
def test_bad_arguments_are_named(labels, options, message):
    with pytest.raises(ValueError, match=message):
        ctc_loss(torch.randn(1, FRAMES, CLASSES), torch.tensor(labels), **options)
