"""The transducer losses, against a sum over every path and against transformers' own."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optimum_gaudi.ops.transducer import transducer_loss

from ..helpers import assert_close

TOKENS, BLANK = 5, 4
DURATIONS = [(), (0, 1, 2, 3, 4), (0, 1, 3), (1, 2), (2, 0, 1)]


class Case:
    def __init__(self, frames, tokens, durations, size=TOKENS, dtype=torch.float32):
        self.frames, self.tokens, self.durations = torch.tensor(frames).int(), torch.tensor(tokens).int(), durations
        self.head = torch.nn.Linear(6, size + len(durations), dtype=dtype)
        self.encoded, self.predicted = (
            torch.randn(len(frames), count, 6, dtype=dtype).mul(2).requires_grad_()
            for count in (max(frames), max(tokens) + 1)
        )
        self.labels = torch.randint(BLANK, (len(frames), max(tokens)))

    def joint(self, frames, predictions):
        return self.head((frames + predictions).relu())

    def logits(self):
        return self.joint(self.encoded[:, :, None], self.predicted[:, None])

    def ours(self, **options):
        inputs = self.encoded, self.predicted, self.labels, self.frames, self.tokens
        return transducer_loss(self.joint, *inputs, blank=BLANK, durations=self.durations, **options)

    def assert_same(self, actual, expected):
        assert_close(actual, expected)
        weights, leaves = torch.rand(actual.shape) + 0.5, [self.encoded, self.predicted, *self.head.parameters()]
        gradients = (torch.autograd.grad((loss * weights).sum(), leaves) for loss in (actual, expected))
        for pair in zip(*gradients, strict=True):
            assert_close(*pair)


def every_path(logits, labels, frames, durations, t=0, u=0):
    """The log probability of each, written out step by step."""
    if t >= frames:
        return
    text, lasting = logits[t, u, :TOKENS].log_softmax(0), logits[t, u, TOKENS:].log_softmax(0)
    for count, score in zip(durations, lasting, strict=True) if durations else [(None, 0)]:
        if later := 1 if count is None else count:
            if (t + later, u) == (frames, len(labels)):
                yield text[BLANK] + score
            yield from (
                text[BLANK] + score + rest for rest in every_path(logits, labels, frames, durations, t + later, u)
            )
        if u < len(labels):
            rests = every_path(logits, labels, frames, durations, t + (count or 0), u + 1)
            yield from (text[labels[u]] + score + rest for rest in rests)


@pytest.mark.parametrize("durations", DURATIONS, ids=str)
def test_losses_and_gradients_are_those_of_a_sum_over_all_paths(durations):
    case = Case([4, 3, 1, 5], [2, 0, 0, 1], durations)
    rows = zip(case.logits(), case.labels, case.frames.tolist(), case.tokens, strict=True)
    paths = [torch.stack([*every_path(x, ids[:count], frames, durations)]) for x, ids, frames, count in rows]
    assert len(paths[0]) > 3
    case.assert_same(case.ours(reduction="none"), -torch.stack([each.logsumexp(0) for each in paths]))


@pytest.mark.parametrize("reduction", ["mean", "mean_volume", "mean_batch", "sum", "none"])
def test_they_are_those_of_stocks_tdt_loss(reduction):
    tdt_loss = pytest.importorskip("transformers.loss.loss_tdt").tdt_loss
    case = Case([37, 20, 9], [11, 14, 1], durations := [0, 1, 2, 3, 4])
    logits, rest = case.logits().split(TOKENS, -1), (case.labels, case.frames, case.tokens, BLANK, durations)
    case.assert_same(case.ours(reduction=reduction, sigma=0.05), tdt_loss(*logits, *rest, 0.05, reduction))


def test_filler_does_not_count_and_a_row_that_no_path_fits_gets_no_gradient():
    case = Case([4, 0, 2], [2, 0, 3], (1, 2))
    losses = case.ours(reduction="none")
    assert losses[0].isfinite() and losses[1:].tolist() == [0, torch.inf]
    (gradient,) = torch.autograd.grad(losses.sum(), case.encoded)
    assert gradient[0].abs().sum() > 0 and not gradient[1:].any()
    case.frames[2] = 0
    assert_close(case.ours(), losses[0] / 2)


def test_it_is_computed_in_fp32_under_autocast():
    case = Case([9, 7], [3, 4], (0, 1, 2))
    with torch.autocast("cpu", torch.bfloat16):
        loss = case.ours()
    case.assert_same(loss, case.ours())


def test_no_tensor_of_either_pass_holds_more_than_a_sixteenth_of_the_logits():
    sizes, case = [], Case([32, 30], [7, 5], (0, 1, 2), size=1000)

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))
            return result

    kept = []
    with Sizes():
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            loss = case.ours()
        loss.backward()
    whole = case.logits().numel()
    assert max(sizes) == whole // 16 and sum(kept) < whole // 16
