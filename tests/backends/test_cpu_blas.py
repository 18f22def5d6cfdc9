"""The fp32 kernels for processors below AVX-512, against torch's layers in fp64."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from optimum_gaudi.backends import select_backend
from optimum_gaudi.backends.cpu import backend, onednn
from optimum_gaudi.execution.preparation import Preparation

from ..helpers import assert_close, model_pair, operators_of, random_batch

pytestmark = pytest.mark.skipif(not onednn.has(torch.float32), reason="needs x86")


@pytest.fixture(autouse=True)
def amd_below_avx512(monkeypatch):
    monkeypatch.setattr(onednn, "beats_blas", lambda: False)
    monkeypatch.setattr(backend, "_processor", lambda: {"vendor_id": "AuthenticAMD"})
    with torch.no_grad():
        yield


def fast(layer, hidden, gelu=False):
    return select_backend("cpu").kernels.for_inference(layer, gelu, torch.float32)(hidden)


def exact(layer, hidden, gelu):
    output = copy.deepcopy(layer).double()(hidden.double())
    return (F.gelu(output) if gelu else output).float()


@pytest.mark.parametrize(("bias", "gelu"), [(True, True), (False, False)])
@pytest.mark.parametrize(
    ("threads", "rows", "width", "in_slabs"),
    [
        (1, (), 768, True),
        (2, (3, 5), 1536, True),
        (3, (7,), 768, True),
        (2, (7,), 771, False),
        (16, (7,), 768, False),
        (2, (2, 600), 768, False),
    ],
)
def test_a_linear_layer(threads, rows, width, in_slabs, bias, gelu, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer, hidden = torch.nn.Linear(20, width, bias=bias), torch.randn(*rows, 40)[..., ::2]
    actual = fast(layer, hidden, gelu)
    assert_close(actual, exact(layer, hidden, gelu), 1e-5)
    assert actual.is_contiguous()
    assert ("aten::bmm" in operators_of(lambda: fast(layer, hidden, gelu))) == in_slabs


def test_intel_keeps_mkls_own_division_of_the_work(monkeypatch):
    monkeypatch.setattr(backend, "_processor", lambda: {"vendor_id": "GenuineIntel"})
    assert select_backend("cpu").kernels.for_inference(torch.nn.Linear(20, 768), False, torch.float32) is None


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("length", [599, 601, 602, 603, 604])
@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (3, 1), (2, 2)])
def test_a_strided_convolution(taps, stride, length, channels_last):
    layer, hidden = torch.nn.Conv1d(5, 7, taps, stride), torch.randn(2, length, 5).mT
    hidden = hidden if channels_last else hidden.contiguous()
    assert_close(fast(layer, hidden, True), exact(layer, hidden, True), 1e-5)


def test_pairs_of_outputs_take_five_sixths_of_the_arithmetic():
    layer, hidden = torch.nn.Conv1d(5, 7, 3, 2), torch.randn(1, 801, 5).mT
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as ours:
        fast(layer, hidden)
    with FlopCounterMode(display=False) as plain:
        layer(hidden)
    assert 6 * ours.get_total_flops() == 5 * plain.get_total_flops()


@pytest.mark.parametrize("valid", [200, 201])
def test_what_follows_an_outputs_window_does_not_reach_it(valid):
    layer, hidden = torch.nn.Conv1d(5, 7, 3, 2), torch.randn(1, 801, 5).mT
    expected = fast(layer, hidden)[..., :valid]
    hidden[..., 2 * valid + 1 :] = torch.nan
    assert torch.equal(fast(layer, hidden)[..., :valid], expected)


@pytest.mark.parametrize(("rows", "length"), [(1, 1), (1, 128), (3, 129), (2, 400)])
@pytest.mark.parametrize(("taps", "groups", "bias"), [(128, 3, True), (65, 1, False), (19, 2, True)])
def test_a_long_filter(taps, groups, bias, rows, length):
    layer = torch.nn.Conv1d(6, 12, taps, padding=taps // 2, groups=groups, bias=bias)
    layer, hidden = torch.nn.utils.parametrizations.weight_norm(layer, dim=2), torch.randn(rows, length, 6).mT
    assert_close(fast(layer, hidden, True), exact(layer, hidden, True), 1e-5)
    assert ("aten::fft_irfft" in operators_of(lambda: fast(layer, hidden))) == (taps > 19)


def test_a_model_that_needs_all_three_follows_its_weights():
    stock, ours = model_pair(num_conv_pos_embeddings=128, intermediate_size=768)
    audio, preparation = random_batch([40_000])["input_values"], Preparation()
    for _ in range(2):
        forward = partial(preparation(ours, torch.float32), audio)
        assert_close(forward().logits, stock(audio).logits)
        assert {"aten::fft_irfft", "aten::bmm", "aten::mm"} <= operators_of(forward)
        for parameter in stock.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
        ours.load_state_dict(stock.state_dict())
