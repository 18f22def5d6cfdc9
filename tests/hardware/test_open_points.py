"""What no documentation settles about a real card. `make test-hpu` prints the answers.

Tests marked `probe` cover behaviour that the package avoids: on a real card they pass or fail as findings, without
failing the run. On the simulated card they only show that the probes themselves work.
"""

import inspect
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

from optimum_gaudi.backends import KernelOptions

from ..helpers import assert_close

SIMULATED = find_spec("simulated_gaudi") is not None
probe = pytest.mark.xfail(not SIMULATED, reason="a finding about the card; the package does not rely on it")


@pytest.fixture(autouse=True)
def only_documented_rules(monkeypatch):
    if SIMULATED:
        monkeypatch.setattr("simulated_gaudi.card.card.strict", False)


@pytest.fixture
def kernels(backend):
    if not backend.kernels.can_capture_ctc(KernelOptions()):
        pytest.skip("this card or bridge has no fused kernels")
    return import_module("habana_frameworks.torch.hpex.kernels")


def names(function):
    return list(inspect.signature(function).parameters)


def test_the_bridges_api_is_still_the_one_that_the_package_calls(backend, kernels):
    sdpa = "q k v attn_mask dropout_p is_causal scale softmax_mode recompute_mode"
    assert names(kernels.FusedSDPA.forward)[1:10] == sdpa.split()
    ctc = "log_probs targets input_lengths target_lengths blank reduction zero_infinity"
    assert names(kernels.CTCLoss.forward)[1:8] == ctc.split()
    assert {"lr", "betas", "eps"} <= set(names(backend.kernels.fused_adamw))
    assert {"graph_compilations", "cpu_fallbacks", "memory_allocated (GB)"} <= set(backend.monitor.counters())
    if backend.lazy:
        assert {"disable_tensor_cache", "max_graphs"} <= set(names(torch.hpu.wrap_in_hpu_graph))
        assert {"model", "inplace", "allow_unused_input"} <= set(names(torch.hpu.ModuleCacher.__call__))


@pytest.mark.parametrize(
    ("targets", "frames", "tokens", "zero_infinity"),
    [
        pytest.param([1, 2, 2], 9, 3, False, id="fewer frames than the batch"),
        pytest.param([1, 1, 1], 1, 1, False, id="one frame and one token, as filler rows have"),
        pytest.param([1, -100, -100], 12, 1, False, id="-100 padding", marks=probe),
        pytest.param([1, 1, 1], 3, 3, True, id="zero_infinity", marks=probe),
        pytest.param([1, 1, 1], 12, 0, False, id="empty target", marks=probe),
    ],
)
def test_the_ctc_kernel(kernels, targets, frames, tokens, zero_infinity):
    """Run it on a Gaudi 3 in lazy mode above all: Intel's own tests skip that case."""
    logits = torch.randn(12, 2, 5)
    batch = torch.tensor([[3, 4, 1], targets]), torch.tensor([12, frames]), torch.tensor([3, tokens])
    results = []
    for loss_of, device in ((kernels.CTCLoss.apply, "hpu"), (F.ctc_loss, "cpu")):
        leaf = logits.clone().to(device).requires_grad_()
        loss = loss_of(leaf.log_softmax(-1), *(tensor.to(device) for tensor in batch), 0, "none", zero_infinity)
        results.append([tensor.detach().cpu() for tensor in (loss, *torch.autograd.grad(loss.sum(), leaf))])
    assert_close(*results, 1e-3)


@pytest.mark.parametrize(
    ("frames", "head_size", "real", "hidden"),
    [
        pytest.param(1749, 64, 1, -1e9, id="35 s with one attendable frame"),
        pytest.param(333, 80, 200, -1e9, id="head size of XLS-R 1B"),
        pytest.param(333, 120, 200, -1e9, id="head size of XLS-R 2B"),
        pytest.param(14_999, 64, 9000, -1e9, id="300 s", marks=pytest.mark.skipif(SIMULATED, reason="needs 5 GB")),
        pytest.param(50, 64, 20, -torch.inf, id="-inf mask", marks=probe),
        pytest.param(50, 64, 20, False, id="bool mask without recompute", marks=probe),
        pytest.param(50, 64, 0, -1e9, id="fully masked row", marks=probe),
    ],
)
def test_the_attention_kernel(kernels, frames, head_size, real, hidden):
    inputs, mask = torch.randn(3, 1, 1, frames, head_size), (torch.arange(frames) < real)[None, None, None]
    given = torch.where(mask, 0.0, hidden) if hidden else mask
    options = (0.0, False, None, "None", False)
    output = kernels.FusedSDPA.apply(*(tensor.to("hpu") for tensor in (*inputs, given)), *options).cpu()
    assert output.isfinite().all()
    if real:
        assert_close(output, F.scaled_dot_product_attention(*inputs, mask), 2e-3)


@probe
def test_autocast_lists_and_int64_are_as_in_release_1_19(backend):
    x = torch.ones(2, 2, device="hpu")
    with torch.autocast("hpu", torch.bfloat16):
        assert {y.dtype for y in (x * x, x.mean(), x.log_softmax(0), F.layer_norm(x, [2]))} == {torch.bfloat16}
        assert {y.dtype for y in ((x @ x) / 2, (x @ x).exp(), x @ x + x)} == {torch.float32}
    holds_64_bits = (torch.tensor([2**30]).to("hpu") * 4).item() == 2**32
    assert holds_64_bits == (not backend.lazy and torch.hpu.get_device_name() != "GAUDI")


def step_torchs_fused_adamw(x):
    weight = torch.nn.Parameter(x)
    weight.grad = torch.ones_like(x)
    torch.optim.AdamW([weight], fused=True).step()
    return weight.detach()


@probe
@pytest.mark.parametrize(
    "operation",
    [
        pytest.param(lambda x: F.max_pool1d(x, 2), id="max_pool1d"),
        pytest.param(lambda x: x.unfold(-1, 3, 2).sum(-1), id="unfold"),
        pytest.param(lambda x: torch.randint(9, (4,), device=x.device), id="int64 randint"),
        pytest.param(step_torchs_fused_adamw, id="adamw_torch_fused", marks=pytest.mark.xfail(reason="in no table")),
    ],
)
def test_an_unlisted_operator_stays_on_the_card(backend, operation):
    before = backend.monitor.counters()["cpu_fallbacks"]
    operation(torch.randn(2, 3, 16).to("hpu")).cpu()
    assert backend.monitor.counters()["cpu_fallbacks"] == before


@probe
@pytest.mark.parametrize(("kernel", "dilation"), [(3, 2), (3, 3)])
def test_the_x_vector_heads_dilated_convolution(kernel, dilation):
    x, weight = torch.randn(2, 512, 99), torch.randn(512, 512, kernel) / 40
    output = F.conv1d(x.to("hpu"), weight.to("hpu"), dilation=dilation).cpu()
    assert_close(output, F.conv1d(x, weight, dilation=dilation), 1e-3)
