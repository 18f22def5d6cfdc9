import math

import pytest
import torch

from optimum_gaudi.ops import compute_mask_indices, ctc_loss
from optimum_gaudi.tools.doctor import run_checks

from ..helpers import assert_close, frames_in, model_pair, random_batch
from ..ops.test_norm import normalized_conv
from .helpers import on_card

SAMPLES = 35 * 16_000 + 77


def test_the_doctor_finds_nothing(backend):
    assert [result for result in run_checks(backend) if result.status == "FAILED"] == []


def test_fused_adamw_follows_its_own_formula(backend):
    if backend.kernels.fused_adamw is None:
        pytest.skip("this bridge has no FusedAdamW")
    lr, first, second, eps, decay = 1e-2, 0.8, 0.9, 1e-2, 0.1
    expected, mean, square = torch.randn(50).double(), 0, 0
    weight = torch.nn.Parameter(expected.float().to("hpu"))
    optimizer = backend.kernels.fused_adamw([weight], lr, (first, second), eps, decay)
    for step, gradient in enumerate(0.05 * torch.randn(5, 50), 1):
        weight.grad = gradient.to("hpu")
        optimizer.step()
        mean, square = first * mean + (1 - first) * gradient, second * square + (1 - second) * gradient**2
        step_size = lr * math.sqrt(1 - second**step) / (1 - first**step)
        expected = expected * (1 - lr * decay) - step_size * mean / (square.sqrt() + eps)
    assert_close(weight.detach().cpu(), expected.float())
    assert optimizer.param_groups[0]["step"] == 5


def test_lengths_stay_exact_under_autocast_on_a_35_s_clip():
    lengths = [SAMPLES, 200_300, 82_319]
    batch = on_card(random_batch(lengths, SAMPLES + 5000))
    with torch.autocast("hpu", torch.bfloat16), torch.no_grad():
        output = model_pair()[1].to("hpu")(**batch | {"attention_mask": batch["attention_mask"].bfloat16()})
    logits, frames = output.logits.cpu(), [frames_in(n) for n in lengths]
    assert (logits[:, :, 1] != -100).sum(-1).tolist() == frames == [1749, 625, 256]
    assert_close(output.loss.cpu(), ctc_loss(logits, batch["labels"].cpu(), torch.tensor(frames)))


def test_masks_stay_exact_under_autocast_on_a_35_s_clip():
    real = torch.arange(1800) < torch.tensor([[1749], [1001], [257]])
    with torch.autocast("hpu", torch.bfloat16):
        # Spans of one frame with probability 1 cover exactly the real frames; a half masks half, to the frame.
        whole, half = (compute_mask_indices(real.shape, p, 1, real.to("hpu")).cpu() for p in (1.0, 0.5))
    assert torch.equal(whole, real)
    assert (half.sum(-1) - real.sum(-1) / 2).abs().tolist() == [0.5] * 3


def test_norm_statistics_stay_exact_under_autocast_on_a_35_s_clip(monkeypatch):
    samples, filters, gain, shift = torch.randn(1, SAMPLES + 5000) + 3, torch.randn(8, 10), *torch.randn(2, 8)
    # Redo the one matmul that is meant to be in bf16 in full precision, which leaves only the statistics' error.
    monkeypatch.setattr(torch, "bmm", lambda inputs, weights: inputs.cpu() @ weights.cpu())
    with torch.autocast("hpu", torch.bfloat16):
        inputs = [tensor.to("hpu") for tensor in (samples, torch.tensor([SAMPLES]), filters, gain, shift)]
        output = normalized_conv(*inputs[:3], 5, *inputs[3:], 1e-5)
    convolved = torch.nn.functional.conv1d(samples[None, :, :SAMPLES].double(), filters[:, None].double(), stride=5)
    expected = torch.nn.functional.group_norm(convolved, 8, gain.double(), shift.double()).mT.float()
    assert_close(output[:, : expected.shape[1]], expected)
