"""The CPU's own attention against torch's in float64. It is called directly, as not every processor would choose it."""

import pytest
import torch
import torch.nn.functional as F

from optimum_gaudi.backends import KernelOptions, select_backend
from optimum_gaudi.backends.cpu import attention, backend, onednn

pytestmark = pytest.mark.skipif(not onednn.has(torch.float32), reason="needs oneDNN on x86")
in_both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def ours(query, key, value, mask=None):
    return attention.RecomputingAttention.apply(query, key, value, mask, query.shape[-1] ** -0.5)


def with_gradients(attend, inputs, mask, dtype):
    *leaves, incoming = (tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs)
    output = attend(*leaves, mask.to(dtype) if mask is not None and mask.is_floating_point() else mask)
    return [each.double() for each in (output, *torch.autograd.grad(output, leaves, incoming))]


def test_bf16_stays_precise_when_the_keys_share_a_large_part():
    """As they do in wav2vec2-base-960h, whose scores would be rounded by whole units."""
    query, key, value = torch.randn(3, 1, 2, 80, 16).bfloat16()
    key += 100 * torch.randn(16).bfloat16()
    exact = F.scaled_dot_product_attention(query.double(), key.double(), value.double())
    assert (ours(query, key, value) - exact).norm() < 0.02 * exact.norm()


@in_both_dtypes
@pytest.mark.parametrize("mask", [None, "keys", "additive"])
def test_results_and_gradients_are_as_close_to_float64_as_torchs(mask, dtype, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES", 2 * 70 * 90)
    inputs = [torch.randn(2, 3, length, 8).bfloat16() for length in (70, 90, 90, 70)]
    masks = {
        "keys": (torch.arange(90) < torch.tensor([[90], [31]]))[:, None, None],
        "additive": torch.randn(2, 3, 70, 90).bfloat16(),
    }
    runs = ((ours, dtype), (F.scaled_dot_product_attention, dtype), (F.scaled_dot_product_attention, torch.float64))
    results = (with_gradients(attend, inputs, masks.get(mask), precision) for attend, precision in runs)
    for mine, theirs, truth in zip(*results, strict=True):
        assert (mine - truth).norm() < min(4 * (theirs - truth).norm(), 0.02 * truth.norm())


@in_both_dtypes
@pytest.mark.parametrize("score", [300.0, -300.0])
def test_scores_whose_exponential_is_out_of_range_still_pick_their_key(score, dtype):
    query, key, value = torch.randn(3, 1, 2, 70, 8).to(dtype)
    mask = torch.full((1, 2, 70, 70), score - 100, dtype=dtype)
    mask[..., 5] = score
    torch.testing.assert_close(ours(query, key, value, mask), value[:, :, 5:6].expand_as(value))


@pytest.mark.parametrize(
    ("dtype", "vendor", "avx512", "amx", "chosen"),
    [
        (torch.bfloat16, "AuthenticAMD", True, False, True),
        (torch.bfloat16, "GenuineIntel", True, True, False),
        (torch.float32, "AuthenticAMD", True, False, True),
        (torch.float32, "AuthenticAMD", False, False, False),
        (torch.float32, "GenuineIntel", True, False, False),
    ],
)
def test_it_runs_only_where_torchs_kernel_is_slow(dtype, vendor, avx512, amx, chosen, monkeypatch):
    monkeypatch.setattr(onednn, "has", lambda _: True)
    monkeypatch.setattr(onednn, "beats_blas", lambda: avx512)
    monkeypatch.setattr(backend, "_processor", lambda: {"vendor_id": vendor})
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    inputs = torch.randn(3, 1, 1, 300, 8, dtype=dtype, requires_grad=True)
    for mask in (None, torch.ones(1, 1, 1, 300, dtype=torch.bool), torch.randn(1, 1, 300, 300, dtype=dtype)):
        output = select_backend("cpu").kernels.attention(*inputs, mask, 0.0, None, False, KernelOptions())
        assert ("Recomputing" in output.grad_fn.name()) == chosen
        assert not chosen or torch.equal(output, ours(*inputs, mask))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 5, 20])
@torch.no_grad()
def test_a_decoders_attention_over_transposed_keys_or_its_cache_is_float64s(dtype, queries):
    query, key, value = (torch.randn(3, 2, length, 16).to(dtype) for length in (queries, 70, 70))
    kernels, mask = select_backend("cpu").kernels, torch.rand(3, 1, queries, 70) > 0.3
    for keys, given in ((key.mT.contiguous().mT, None), (key, mask)):
        expected = torch.nn.functional.scaled_dot_product_attention(query.double(), key.double(), value.double(), given)
        actual = kernels.attention(query, keys, value, given, 0.0, None, False, KernelOptions())
        assert actual.dtype == dtype and (actual - expected).abs().max() < (1e-5 if dtype == torch.float32 else 0.02)
