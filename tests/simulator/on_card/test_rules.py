"""Every rule of the simulated card fires. A card that lets everything pass would prove nothing."""

import collections
import copy
import gc
import random
from contextlib import closing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from habana_frameworks.torch import core, hpu
from habana_frameworks.torch.hpex.kernels import CTCLoss, FusedSDPA
from habana_frameworks.torch.hpex.normalization import FusedClipNorm
from habana_frameworks.torch.hpex.optimizers import FusedAdamW
from simulated_gaudi.card import DocumentedError, UnverifiedError, card, watch
from simulated_gaudi.settings import is_lazy

from optimum_gaudi.workers.pool import Processes

from ...helpers import assert_close

lazy = pytest.mark.skipif(not is_lazy(), reason="a rule of lazy mode")
eager = pytest.mark.skipif(is_lazy(), reason="a rule of eager mode")


def ones(*shape, dtype=torch.float32, grad=False):
    return torch.ones(shape, dtype=dtype).to("hpu").requires_grad_(grad)


def ints(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype).to("hpu")


@pytest.fixture(autouse=True)
def no_graphs_left_to_the_collector():
    """These tests use the bridge's wrappers with no guard."""
    gc.disable()
    yield
    gc.enable()


def capture(action):
    with hpu.graph(hpu.HPUGraph()):
        action()


def sdpa(*options, dtype=torch.float32, grad=False):
    return FusedSDPA.apply(*(ones(1, 1, 2, 4, dtype=dtype, grad=grad) for _ in range(3)), *options)


def ctc(targets=(1, 2), frames=4, tokens=2, *options, dtype=torch.float32, lengths=torch.int64):
    return CTCLoss.apply(
        ones(4, 1, 3, dtype=dtype), ints([targets]), ints([frames], lengths), ints([tokens], lengths), *options
    )


def parameter(dtype=torch.float32, device="hpu"):
    weight = torch.nn.Parameter(torch.ones(2, dtype=dtype).to(device))
    weight.grad = torch.ones_like(weight)
    return weight


DOCUMENTED = {
    "same device": lambda: ones(2, 2) @ torch.ones(2, 2),
    "index 0": lambda: hpu.set_device(1),
    "softmax_mode is a string": lambda: sdpa(None, 0.0, False, None, None),
    "unknown softmax_mode": lambda: sdpa(None, 0.0, False, None, "exact"),
    "fp32 or bf16": lambda: sdpa(dtype=torch.float16),
    "one dtype": lambda: FusedSDPA.apply(ones(1, 2, 4), ones(1, 2, 4, dtype=torch.bfloat16), ones(1, 2, 4)),
    "on the card": lambda: FusedSDPA.apply(*torch.ones(3, 1, 2, 4)),
    "q's dtype": lambda: sdpa(ones(1, 1, 1, 2), dtype=torch.bfloat16),
    "fast softmax": lambda: sdpa(None, 0.0, False, None, "fast", grad=True),
    "fp32 softmax": lambda: sdpa(None, 0.0, False, None, "fp32"),
    "valid_seq_len": lambda: sdpa(None, 0.0, False, None, "None", None, ints([1])),
    "return_dropout_mask": lambda: sdpa(None, 0.1, False, None, "None", None, None, "left", True),
    "return_attn_probs": lambda: sdpa(None, 0.0, False, None, "None", None, None, "left", False, True, grad=True),
    "lengths as tensors": lambda: CTCLoss.apply(ones(4, 1, 3), ints([[1]]), [4], [1]),
    "all four tensors": lambda: CTCLoss.apply(ones(4, 1, 3), ints([[1]]), torch.tensor([4]), ints([1])),
    "fp32 log-probabilities": lambda: ctc(dtype=torch.bfloat16),
    "int32 or int64": lambda: CTCLoss.apply(ones(4, 1, 3), ones(1, 1), ints([4]), ints([1])),
    "unknown reduction": lambda: ctc((1, 2), 4, 2, 0, "max"),
    "parameters on the card": lambda: FusedAdamW([parameter(device="cpu")]).step(),
}

UNVERIFIED = {
    "never -inf": lambda: sdpa(torch.tensor([[[[0, -torch.inf]]]]).to("hpu")),
    "fully masked": lambda: sdpa(-1e9 * ones(1, 1, 1, 2)),
    "least of the dtype": lambda: sdpa(torch.tensor([[[[0, torch.finfo().min]]]]).to("hpu")),
    "bool mask only in inference": lambda: sdpa(ints([[[[1, 1]]]], torch.bool), grad=True),
    "with recompute on": lambda: sdpa(ints([[[[1, 1]]]], torch.bool), 0.0, False, None, "None", False),
    "a mask for each row": lambda: FusedSDPA.apply(*ones(3, 2, 1, 2, 4), ones(1, 1, 2, 2)),
    "float64": lambda: ones(2).double(),
    "both a mask and is_causal": lambda: sdpa(ints([[[[1, 1]]]], torch.bool), 0.0, True),
    "valid class ids": lambda: ctc((1, -100), 4, 1),
    "empty targets": lambda: ctc((1, 2), 4, 0),
    "zero_infinity": lambda: ctc((1, 2), 4, 2, 0, "mean", True),
    "cannot be aligned": lambda: ctc((1, 1), 2, 2),
    "int64 lengths": lambda: ctc(lengths=torch.int32),
    "mul on torch.bool": lambda: ones(2, dtype=torch.bool) * ones(2, dtype=torch.bool),
    "ne on torch.bool": lambda: ones(2, dtype=torch.bool) != 0,
    "gather on torch.int64": lambda: torch.ops.aten.gather(ints([1, 2]), 0, ints([0])),
    "random on torch.int64": lambda: torch.randint(5, (2,), device="hpu"),
    "glu on torch.bfloat16": lambda: F.glu(ones(2, dtype=torch.bfloat16)),
    "empty parameter group": lambda: FusedAdamW([{"params": []}, {"params": [parameter()]}]).step(),
    "first parameter's dtype": lambda: FusedClipNorm([parameter()], 1).clip_norm([parameter(torch.bfloat16)]),
}

NO_KERNEL = {
    "batch norm cast to bf16": lambda x: F.batch_norm(x.bfloat16(), *x.bfloat16()),
    "complex": lambda x: x.to(torch.complex64),
    "cummax": lambda x: x.cummax(0),
    "F.unfold": lambda x: F.unfold(x[None, None], 1),
    "stable sort on dim 0": lambda x: x[:, :2].sort(dim=0, stable=True),
    "long stable sort": lambda x: x.sort(dim=1, stable=True),
    "integer topk": lambda x: x.int().topk(1),
    "integer scatter_add": lambda x: x.int().scatter_add(0, x.long(), x.int()),
}

HOST_READS = {
    "item": lambda x: x[0].item(),
    "branch": lambda x: bool(x.sum() > 0),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: x.nonzero(),
    "mask index": lambda x: x[x > 0],
    "masked_select": lambda x: x.masked_select(x > 0),
}

FROZEN = HOST_READS | {
    "python": lambda x: random.random(),
    "numpy": lambda x: np.random.rand(),
    "torch on the host": lambda x: torch.rand(()),
    "upload": lambda x: torch.ones(2).to("hpu"),
    "random state": lambda x: hpu.get_rng_state(),
    "ctc_loss": lambda x: F.ctc_loss(x.expand(4, 1, 2), x.long()[None], [4], [1]),
}


@pytest.mark.parametrize("rule", DOCUMENTED)
def test_documented_errors_fire_at_both_levels(rule, monkeypatch):
    monkeypatch.setattr(card, "strict", False)
    with pytest.raises(DocumentedError, match=rule):
        DOCUMENTED[rule]()


@pytest.mark.parametrize("rule", UNVERIFIED)
def test_what_is_unverified_fails_only_the_strict_level(rule, monkeypatch):
    with pytest.raises(UnverifiedError, match=rule):
        UNVERIFIED[rule]()
    monkeypatch.setattr(card, "strict", False)
    UNVERIFIED[rule]()


@pytest.mark.parametrize("action", NO_KERNEL.values(), ids=NO_KERNEL)
def test_an_op_without_a_kernel_is_counted_can_be_forbidden_and_fails_a_capture(action, monkeypatch):
    x, metric = ones(2, 40), hpu.metrics.metric_global("cpu_fallback")
    before = dict(metric.stats())["TotalNumber"]
    action(x)
    assert dict(metric.stats())["TotalNumber"] > before
    if is_lazy():
        with pytest.raises(DocumentedError, match="not supported during hpu graph capturing"):
            capture(lambda: action(x))
    monkeypatch.setenv("PT_HPU_PLACE_ON_CPU", "none")
    with pytest.raises(DocumentedError, match="forbids the fallback"):
        action(x)


@pytest.mark.parametrize("action", HOST_READS.values(), ids=HOST_READS)
def test_host_reads_are_counted(action):
    with watch() as seen:
        action(ones(2))
    assert seen["host_read"] > 0


@lazy
@pytest.mark.parametrize("action", FROZEN.values(), ids=FROZEN)
def test_what_a_capture_would_freeze_is_refused(action):
    x = ones(2)
    with pytest.raises(UnverifiedError, match="frozen"):
        capture(lambda: action(x))


def test_first_generation_gaudi_has_no_fused_kernels_and_no_fp16(monkeypatch):
    monkeypatch.setattr("simulated_gaudi.kernels.GENERATION", "GAUDI")
    monkeypatch.setattr("simulated_gaudi.operators.GENERATION", "GAUDI")
    for kernel in (sdpa, ctc):
        with pytest.raises(DocumentedError, match="first-generation"):
            kernel()
    with watch() as seen:
        ones(2, dtype=torch.float16).exp()
    assert seen["fallback"] == 1


def test_signatures_are_the_bridges():
    for call in (lambda: hpu.synchronize("hpu"), lambda: FusedAdamW([parameter()], amsgrad=True)):
        with pytest.raises(TypeError):
            call()
    assert not hasattr(hpu, "empty_cache")
    assert FusedClipNorm([parameter()], 1).clip_norm([parameter()]).shape == (1,)
    assert FusedClipNorm([parameter()], 1).clip_norm([]).is_cpu


def test_int64_is_held_in_32_bits_in_lazy_mode():
    assert (ints([2**30]) * 4).item() == ints([2**32]).item() == (0 if is_lazy() else 2**32)


def test_float64_is_held_in_32_bits():
    assert torch.tensor(0.1, dtype=torch.float64).to("hpu").cpu().item() == torch.tensor(0.1).item() != 0.1


def test_fused_adamw_counts_the_steps_in_which_a_group_has_any_gradient():
    early, late, idle = parameter(), parameter(), parameter()
    optimizer = FusedAdamW([{"params": [early, late]}, {"params": [idle]}], lr=1.0)
    gradient, late.grad, idle.grad = late.grad, None, None
    for _ in range(1000):
        optimizer.step()
    late.grad = gradient
    optimizer.step()
    assert [group.get("step") for group in optimizer.param_groups] == [1001, None]
    assert optimizer.state[late]["step"] == 0
    assert 1 - late[0].item() == pytest.approx(0.1 * (1 - 0.999**1001) ** 0.5 / 0.001**0.5, rel=1e-3)  # Not 1.


def test_scratch_memory_runs_out_in_words_of_its_own(monkeypatch):
    x = ones(2)
    monkeypatch.setattr(card, "workspace", 0)
    with pytest.raises(RuntimeError, match="PT_SYNHELPER workspace Allocation of size"):
        x.exp().cpu()


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="earlier releases pass the path alone")
def test_torchs_way_of_writing_a_trace_fails(tmp_path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.HPU]) as profile:
        ones(2).exp()
    with pytest.raises(TypeError):
        profile.export_chrome_trace(str(tmp_path / "trace.json"))


@eager
def test_a_compiled_graph_has_random_state_that_only_torchs_manual_seed_resets():
    x, draw = ones(4), torch.compile(lambda x: x * torch.rand_like(x), backend="hpu_backend")
    torch.manual_seed(3)
    states = torch.get_rng_state(), hpu.get_rng_state()
    first = draw(x).tolist()
    assert not torch.equal(torch.get_rng_state(), states[0]) and torch.equal(hpu.get_rng_state(), states[1])
    hpu.manual_seed(3)
    torch.set_rng_state(states[0])
    assert draw(x).tolist() != first
    torch.manual_seed(3)
    assert draw(x).tolist() == first


def test_autocast_has_its_own_lists():
    x, low = ones(2, 2), ones(2, 2, dtype=torch.bfloat16)
    with torch.autocast("hpu", torch.bfloat16):
        lowered = [x * x, x * 2, x.mean(), x.softmax(0), x.log_softmax(0), x @ x, F.dropout(x), low + low]
        lowered += [F.layer_norm(x, [2], x[0], x[0]), F.group_norm(x, 1), F.conv1d(x[None], x[:, :, None])]
        full = [low / low, low.exp(), low.rsqrt(), low**2, low.topk(1).values, low + x, torch.cat([low, x]), F.gelu(x)]
        assert (ones(1) * 625).item() == 624
    assert {tensor.dtype for tensor in lowered} == {torch.bfloat16}
    assert {tensor.dtype for tensor in full} == {torch.float32}


def test_the_card_has_a_generator_of_its_own_that_torch_seeds():
    draws = []
    for _ in range(2):
        torch.manual_seed(3)
        with watch() as seen:
            draws.append(torch.rand(4, device="hpu").cpu())
        assert seen["host_draw"] == 0
    assert torch.equal(*draws)


def test_only_a_new_shape_compiles_a_recipe():
    counts = []
    for size in (71, 71, 73):
        x = ones(size)
        hpu.synchronize()
        with watch() as seen:
            x.sin()
            core.mark_step()
        counts.append(seen["recipe"])
    assert counts == [1, 0, 1]


def test_graphs_need_lazy_mode_and_the_compiler_eager_mode():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + 1, backend="hpu_backend")
    with pytest.raises(Exception, match="needs eager mode" if is_lazy() else "need lazy mode"):
        compiled(ones(2)) if is_lazy() else hpu.HPUGraph()


@eager
def test_the_compiler_refuses_an_unknown_option_and_the_cacher_silently_caches_nothing():
    with pytest.raises(Exception, match="no option"):
        torch.compile(lambda x: x - 1, backend="hpu_backend", options={"use_hpugraph": True})(ones(2))
    with watch() as seen:
        hpu.ModuleCacher()(Scale())(ones(2))
    assert (seen["capture"], seen["uncaptured"]) == (0, 1)


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.factor, self.calls = torch.nn.Parameter(ones(2)), 2, []

    def forward(self, x, noise=False):
        self.calls.append(self.training)
        return x * self.weight * self.factor + (torch.rand_like(x) if noise else 0)


@lazy
class TestGraphs:
    def test_a_replay_runs_no_python_overwrites_its_inputs_and_reuses_its_outputs(self):
        module, first = hpu.wrap_in_hpu_graph(Scale().requires_grad_(False)), ones(2)
        output = module(first)
        module.factor = 100
        module(3 * ones(2))
        assert (len(module.calls), first.tolist(), output.tolist()) == (1, [3, 3], [6, 6])

    def test_freeing_any_graph_silently_ends_the_capture_in_progress(self):
        dropped, module = [hpu.wrap_in_hpu_graph(Scale())], Scale().requires_grad_(False)
        dropped[0](ones(2))
        scale = module.forward
        module.forward = lambda x: (dropped.clear(), gc.collect(), scale(x))[-1]
        hpu.wrap_in_hpu_graph(module)
        assert [module(value * ones(2)).tolist() for value in (1, 5)] == [[2, 2], [2, 2]]

    def test_a_forward_that_raises_leaves_its_capture_open_and_its_dry_run_for_good(self):
        with pytest.raises(TypeError) as caught:
            hpu.wrap_in_hpu_graph(Scale(), disable_tensor_cache=True)(None)
        with pytest.raises(DocumentedError, match="already running"):
            capture(list)
        del caught
        gc.collect()
        with pytest.raises(UnverifiedError, match="dry run"):
            ones(2).cpu()
        capture(list)
        assert ones(2).tolist() == [1, 1]

    def test_a_capture_and_a_replay_switch_dynamic_shapes_off(self):
        module = hpu.wrap_in_hpu_graph(Scale())
        for _ in range(2):
            hpu.enable_dynamic_shape()
            module(ones(2))
            assert not hpu.get_dynamic_shape_status()

    def test_a_replay_draws_afresh_on_the_card(self):
        module = hpu.wrap_in_hpu_graph(Scale().requires_grad_(False))
        assert len({module(ones(2), True).sum().item() for _ in range(5)}) == 5

    def test_what_is_in_a_graphs_key(self):
        module = hpu.wrap_in_hpu_graph(Scale().requires_grad_(False), max_graphs=7)
        calls = [
            (1, lambda: module(ones(2, 2))),
            (0, lambda: module(ones(2, 2, dtype=torch.bfloat16))),
            (1, lambda: module(ones(3, 2))),
            (1, lambda: module(ones(2, 2).T)),
            (1, lambda: module(ones(2, 2), False)),
            (1, lambda: module(x=ones(2, 2), noise=False)),
            (1, lambda: module(noise=False, x=ones(2, 2))),
            (1, torch.autocast("hpu", torch.bfloat16)(lambda: module(ones(2, 2)))),
            (0, lambda: module(ones(9, 2))),
        ]
        for captures, call in calls:
            with watch() as seen:
                call()
            assert seen["capture"] == captures
        assert seen["uncaptured"] == 1

    def test_a_user_dict_a_nested_capture_and_unfold_are_refused(self):
        with pytest.raises(UnverifiedError, match="UserDict"):
            hpu.wrap_in_hpu_graph(Scale())(collections.UserDict(x=ones(2)))
        with pytest.raises(DocumentedError, match="already running"):
            capture(lambda: capture(list))
        with pytest.raises(UnverifiedError, match="unfold"):
            ones(4).unfold(0, 2, 1)

    def test_the_cacher_serves_only_training_up_to_its_limit(self):
        module = hpu.ModuleCacher(max_graphs=1)(Scale())
        with watch() as seen:
            module(ones(2))
            module(ones(3, 2))
            with torch.no_grad():
                module(ones(2))
            module.eval()(ones(2))
        assert (seen["capture"], seen["uncaptured"]) == (1, 3)

    def test_the_cacher_fixes_the_modules_own_flag_when_it_wraps(self):
        module = hpu.ModuleCacher()(Scale().eval())
        module.train()(ones(2))
        assert module.calls == [False]

    def test_gradient_buffers_are_reused_so_naive_accumulation_is_wrong(self):
        module = hpu.ModuleCacher()(Scale())
        for value in (1, 10):
            module(value * ones(2)).sum().backward()
        assert module.weight.grad.tolist() == [40, 40]  # Not 22.

    def test_an_unused_parameter_is_an_error_or_gets_a_zero_gradient(self):
        module = Scale()
        module.idle = torch.nn.Parameter(ones(2))
        with pytest.raises(DocumentedError, match="allow_unused_input"):
            hpu.ModuleCacher()(copy.deepcopy(module))(ones(2))
        hpu.ModuleCacher()(module, allow_unused_input=True)(ones(2)).sum().backward()
        assert_close(module.idle.grad.cpu(), torch.zeros(2))

    def test_modules_that_cannot_be_graphed(self):
        parent = torch.nn.Sequential(Scale())
        with pytest.raises(DocumentedError, match="hooks"):  # Lazy mode hooks every child.
            hpu.make_graphed_callables(parent[0], (ones(2),))
        with pytest.raises(DocumentedError, match="tuple of tensors"):
            hpu.make_graphed_callables(parent, (2,))
        parent.forward = lambda *args: None
        with pytest.raises(DocumentedError, match="positional-only"):
            hpu.ModuleCacher()(parent)


@pytest.mark.parametrize(("channels", "stride"), [(1, 2), (1, 1), (2, 2)])
def test_a_strided_convolution_of_one_channel_has_a_wrong_weight_gradient(channels, stride):
    inputs, weight, found = torch.randn(2, channels, 20), torch.randn(3, channels, 4), []
    for device in ("cpu", "hpu"):
        leaf = weight.clone().to(device).requires_grad_()
        F.conv1d(inputs.to(device), leaf, stride=stride).sum().backward()
        found.append(leaf.grad.cpu())
    assert torch.allclose(*found, atol=1e-4) == ((channels, stride) != (1, 2))


@eager
def test_a_convolutions_tensors_are_not_saved_from_the_card(tmp_path):
    with pytest.raises(UnverifiedError, match="permuted"):
        torch.save({"state": [ones(2, 1, 3, 3)]}, tmp_path / "state.pt")


@eager
def test_a_compiled_write_to_an_input_copies_all_of_it_but_for_index_copy():
    writes = {
        0: lambda cache, rows, fresh: cache.index_copy_(0, rows, fresh).sum(),
        12: lambda cache, rows, fresh: cache.view(-1, 3)[:3].index_copy_(0, rows, fresh).sum(),
        15: lambda cache, rows, fresh: cache.scatter_(0, rows[:, None].expand(1, 3), fresh).sum(),
    }
    for (copied, write), length in zip(writes.items(), (4, 4, 5), strict=True):
        with watch() as seen:
            torch.compile(write, backend="hpu_backend")(ones(length, 3), ints([1]), ones(1, 3))
        assert seen["elements copied back"] == copied


def test_a_fork_may_not_use_the_card():
    def use():
        return (tensor + 1).cpu()

    tensor = torch.ones(2, device="hpu")
    with closing(Processes(1, [use])) as workers:
        assert "belongs to the process" in str(workers.submit(use).exception())
