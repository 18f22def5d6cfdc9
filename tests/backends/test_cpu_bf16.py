"""The CPU's kernels in bf16, inside a model. They may lose about as much as stock's own bf16 does."""

import copy

import pytest
import torch

from optimum_gaudi.backends.cpu import onednn
from optimum_gaudi.backends.cpu.backend import CpuKernels

from ..helpers import ARCHITECTURES, clips_of, model_pair, operators_of, prepared, random_batch

in_both_norms = pytest.mark.parametrize("name", ["group-post", "layer-stable"])


@pytest.fixture(autouse=True)
def in_pieces(monkeypatch):
    monkeypatch.setattr(CpuKernels, "frames_per_pass", lambda *_: 32)


def error(actual, exact):
    return float((actual.float() - exact).norm() / exact.norm())


def assert_fused(work, *kernels):
    """Elsewhere these tests cover the plain kernels."""
    operators = operators_of(work)
    if onednn.has(torch.bfloat16) and onednn.beats_blas():
        assert operators >= {"mkldnn::_convolution_pointwise", *kernels}


@in_both_norms
@torch.no_grad()
def test_inference_on_the_prepared_copy(name):
    stock, ours = model_pair(num_conv_pos_embeddings=16, **ARCHITECTURES[name])
    batch, rounded = random_batch([22_000, 13_000]), copy.deepcopy(stock).bfloat16()
    inputs, logits = {key: batch[key] for key in ("input_values", "attention_mask")}, []
    assert_fused(lambda: logits.extend(prepared(ours.bfloat16())(**inputs).logits), "mkldnn::_linear_pointwise")
    for row, clip in zip(logits, clips_of(batch), strict=True):
        exact = stock(clip["input_values"]).logits[0]
        allowed = 1.5 * error(rounded(clip["input_values"].bfloat16()).logits[0], exact)
        assert error(row[: len(exact)], exact) < allowed < 0.1


@in_both_norms
def test_training_under_autocast(name):
    stock, ours = model_pair(num_conv_pos_embeddings=16, **ARCHITECTURES[name])
    batch, found = random_batch([22_000, 13_000]), []

    def gradients(model, batches, autocast):
        model.train().freeze_feature_encoder()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = sum(model(**each).loss for each in batches) / len(batches)
        learning = [each for each in model.parameters() if each.requires_grad]
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, learning, materialize_grads=True)])

    assert_fused(lambda: found.append(gradients(ours, [batch], True)), "_Convolution")
    exact, rounded = (gradients(stock, list(clips_of(batch)), autocast) for autocast in (False, True))
    assert error(found[0], exact) < 1.5 * error(rounded, exact) < 0.1
