"""Each kernel against plain torch on the CPU, and a training step against stock transformers."""

import copy
import gc
import io
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC, WhisperConfig, WhisperForConditionalGeneration

from ...adapter import adapt_model
from ...backends import Backend, KernelOptions
from ...backends.fp8 import Fp8Kernels
from ...errors import UsageError, first_line
from ...execution.plan import ExecutionPlan
from ...execution.runner import Runner
from ...models.one_channel import guard_one_channel_convolutions
from ...ops import ctc_loss
from ...training.checkpoints.host_copies import state_on_the_host


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    """One of ok, skipped and FAILED."""
    detail: str


class _NotApplicable(Exception):
    pass


def run_checks(backend: Backend) -> Iterator[Result]:
    """One result per check, as each ends. A failure carries the way around it, and stops no other check."""
    backend.forbid_tf32()
    for name, check, remedy in _CHECKS:
        torch.manual_seed(0)
        try:
            yield Result(name, "ok", check(backend))
        except _NotApplicable as reason:
            yield Result(name, "skipped", str(reason))
        except Exception as error:  # Whatever the device raises is the finding.
            yield Result(name, "FAILED", f"{first_line(error)}. To do without it: {remedy}.")


def _agree(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str:
    """Compare pairs, each relative to its expected tensor's largest value."""
    errors = [(a.detach().cpu().float() - e).abs().max() / e.abs().max() for a, e in zip(actual, expected, strict=True)]
    error = torch.stack(errors).max().item()
    if not error <= tolerance:
        raise ArithmeticError(f"relative error {error:.1e} is above {tolerance:.0e}")
    return f"relative error {error:.1e}"


def _with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor], *to: Any) -> list[Tensor]:
    leaves = [tensor.clone().to(*to).requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output, *torch.autograd.grad(output.float().square().sum(), leaves)]


def _attention(backend: Backend, dtype: torch.dtype, tolerance: float) -> str:
    inputs = torch.randn(3, 2, 4, 100, 64).to(dtype).float().unbind()
    mask = (torch.arange(100) < torch.tensor([[100], [37]]))[:, None, None]
    expected = _with_gradients(
        lambda q, k, v: (q @ k.mT / 8).masked_fill(~mask, -math.inf).softmax(-1) @ v, inputs, "cpu"
    )
    actual = []
    for options in (KernelOptions(), KernelOptions(recompute=True)):

        def attend(q: Tensor, k: Tensor, v: Tensor, options: KernelOptions = options) -> Tensor:
            return backend.kernels.attention(q, k, v, mask.to(q.device), 0.0, None, False, options)

        actual += _with_gradients(attend, inputs, backend.device, dtype)
    return _agree(actual, expected * 2, tolerance)


def _ctc(backend: Backend) -> str:
    logits, labels = torch.randn(3, 50, 32), torch.randint(1, 32, (3, 12))
    frames, tokens = torch.tensor([50, 31, 9]), torch.tensor([12, 7, 2])
    padded = torch.where(torch.arange(12) < tokens[:, None], labels, -100)
    return _agree(
        _with_gradients(lambda x: ctc_loss(x, padded, frames), [logits], backend.device),
        _with_gradients(
            lambda x: F.ctc_loss(x.log_softmax(-1).transpose(0, 1), labels, frames, tokens), [logits], "cpu"
        ),
        1e-3,
    )


def _adamw(backend: Backend) -> str:
    if (fused := backend.kernels.fused_adamw) is None:
        raise _NotApplicable("this device has none")
    start, gradients, changes = torch.randn(64, 64), torch.randn(3, 64, 64), []
    for optimizer_class, device in ((fused, backend.device), (torch.optim.AdamW, "cpu")):
        weight = torch.nn.Parameter(start.clone().to(device))
        # The two differ in where eps and decay enter, which these small values keep below the tolerance.
        optimizer = optimizer_class([weight], lr=1e-2, eps=1e-12, weight_decay=0.01)
        for gradient in gradients:
            weight.grad = gradient.to(device)
            optimizer.step()
        changes.append(weight.detach().cpu() - start)
    return _agree(changes[:1], changes[1:], 2e-3)


def _clip_norm(backend: Backend) -> str:
    if (fused := backend.kernels.fused_clip_norm) is None:
        raise _NotApplicable("this device has none")
    gradients = torch.randn(2, 64, 64)
    weights = [torch.nn.Parameter(torch.zeros(64, 64, device=backend.device)) for _ in gradients]
    clipped = [gradient.clone().to(backend.device) for gradient in gradients]
    for weight, gradient in zip(weights, clipped, strict=True):
        weight.grad = gradient
    norm = fused(weights, 1.0).clip_norm(weights)
    return _agree([norm, *clipped], [gradients.norm(), *(gradients / gradients.norm())], 1e-3)


def _first_convolutions(backend: Backend) -> str:
    """Those of a layer-norm wav2vec2 and of Parakeet, as training runs them."""
    actual, expected = list[Tensor](), list[Tensor]()
    for stock, size in ((nn.Conv1d(1, 64, 10, 5), [16_000]), (nn.Conv2d(1, 64, 3, 2, 1), [100, 80])):
        guard_one_channel_convolutions(ours := copy.deepcopy(stock).to(backend.device))
        signal, plan = torch.randn(2, 1, *size), ExecutionPlan.best_for(backend)
        for layer, run, gradients in (
            (ours, backend.compiled(ours) if plan.compiled else ours, actual),
            (stock, stock, expected),
        ):
            gradients += torch.autograd.grad(run(signal.to(layer.weight.device)).square().sum(), layer.weight)
    return _agree(actual, expected, 2e-3)


def _optimizer_state_is_saved(backend: Backend) -> str:
    layer, file = nn.Conv2d(4, 8, 3).to(backend.device), io.BytesIO()
    optimizer = (backend.kernels.fused_adamw or torch.optim.AdamW)(layer.parameters(), lr=1e-2)
    layer(torch.randn(2, 4, 16, 16).to(backend.device)).square().sum().backward()
    optimizer.step()
    backend.mark_step()
    with state_on_the_host(optimizer):
        torch.save(optimizer.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)["state"][0]
    moments = ("exp_avg", "exp_avg_sq")
    return _agree([saved[name] for name in moments], [optimizer.state[layer.weight][name].cpu() for name in moments], 0)


def _small_model(**options: float) -> Any:
    still = [name for name in Wav2Vec2Config().to_dict() if name.endswith(("dropout", "layerdrop", "_prob"))]
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
    config = Wav2Vec2Config(conv_dim=[32] * 7, **sizes, **dict.fromkeys(still, 0.0) | options)
    return Wav2Vec2ForCTC(config).train()


def _batch(lengths: Sequence[int], backend: Backend) -> dict[str, Tensor]:
    mask = torch.arange(16_000) < torch.tensor(lengths)[:, None]
    batch = {"input_values": torch.randn(mask.shape), "attention_mask": mask, "labels": torch.randint(1, 32, (2, 5))}
    return {name: tensor.to(backend.device) for name, tensor in batch.items()}


def _step(runner: Runner, batch: dict[str, Tensor]) -> Any:
    output = runner(**batch)
    output.loss.backward()
    runner.backend.mark_step()
    return output


def _replayed_step_is_exact(backend: Backend) -> str:
    stock = _small_model()
    ours = adapt_model(copy.deepcopy(stock)).to(backend.device)
    runner, actual, expected = Runner(ours, ExecutionPlan.best_for(backend)), [], []
    for lengths in ([16_000, 16_000], [5000, 11_000], [9000, 4000]):
        batch = _batch(lengths, backend)
        actual.append(_step(runner, batch).loss)
        rows = zip(batch["input_values"].cpu(), batch["labels"].cpu(), lengths, strict=True)
        alone = torch.stack([stock(values[None, :n], labels=labels[None]).loss for values, labels, n in rows]).sum()
        alone.backward()
        expected.append(alone)
    for model, results in ((ours, actual), (stock, expected)):
        results.append(torch.cat([parameter.grad.cpu().flatten() for parameter in model.parameters()]))
    return _agree(actual, expected, 2e-3)


def _replayed_step_is_fresh(backend: Backend) -> str:
    # No dropout, which would make every output differ and so hide frozen masks.
    model = adapt_model(_small_model(mask_time_prob=0.5, mask_time_length=2, layerdrop=0.3)).to(backend.device)
    runner = Runner(model, replace(ExecutionPlan.best_for(backend), bf16_autocast=backend.has_native_bf16()))

    def logits_of(batch: dict[str, Tensor]) -> bytes:
        return bytes(_step(runner, batch).logits.detach().cpu().numpy())

    batch = _batch([16_000, 12_000], backend)
    if (distinct := len({logits_of(batch) for _ in range(6)})) < 6:
        raise ArithmeticError(f"6 steps on one batch drew only {distinct} different masks")
    before = backend.monitor.counters()
    for lengths in ([7000, 15_000], [4000, 0]):
        logits_of(_batch(lengths, backend))
    after = backend.monitor.counters()
    grown = {name: after[name] - before[name] for name in ("graph_compilations", "cpu_fallbacks") if name in after}
    if any(grown.values()):
        raise ArithmeticError(f"new lengths in a known shape caused {grown}")
    return "6 steps drew 6 masks" + ("; new lengths caused no compilation and no CPU fallback" if grown else "")


@torch.no_grad()
def _replays_follow_their_inputs(backend: Backend) -> str:
    model = adapt_model(_small_model()).eval().to(backend.device)
    batches = [_batch(lengths, backend) for lengths in ([16_000, 16_000], [5000, 11_000], [9000, 4000])]
    expected = [model(**batch).logits.cpu() for batch in batches]

    def replayed(when: str) -> tuple[Runner, str]:
        runner = Runner(model, ExecutionPlan.best_for(backend, training=False))
        actual = [runner(**batch).logits.cpu() for batch in batches]
        if (distinct := len({bytes(logits.numpy()) for logits in actual})) < len(batches):
            raise ArithmeticError(f"{len(batches)} different inputs gave only {distinct} different results {when}")
        return runner, _agree(actual, expected, 2e-3)

    def drop_the_others(*_: Any) -> None:
        others.clear()
        gc.collect()

    others = [replayed("on replay")]
    if backend.lazy:  # In the middle of the next capture, which is the worst moment.
        model.base_model.feature_projection.register_forward_hook(drop_the_others)
    return replayed("after other graphs were dropped")[1]


def _replayed_decoding_is_exact(backend: Backend) -> str:
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0) | {"decoder_start_token_id": 1}
    config = WhisperConfig(vocab_size=64, d_model=128, max_source_positions=50, init_std=0.2, **sizes, **tokens)
    model = adapt_model(WhisperForConditionalGeneration(config)).eval().to(backend.device)
    model.generation_config.update(max_length=10, suppress_tokens=[0], begin_suppress_tokens=None)
    for _ in range(3):
        features = (torch.randn(2, 80, 1) + torch.randn(2, 80, 100)).to(backend.device)
        written = model.generate(features)
        # Not the tokens themselves: rounding may decide a near tie either way.
        with torch.no_grad():
            logits = model(features, labels=written).logits.cpu()[..., 1:]
        chosen = logits.take_along_dim((written.cpu()[..., None] - 1).clamp(min=0), -1)[..., 0]
        result = _agree([chosen], [logits.amax(-1)], 2e-3)
    return result


def _fp8_kernels(backend: Backend) -> tuple[Fp8Kernels, Fp8Kernels]:
    """The card's, and their emulation."""
    try:
        kernels = backend.fp8_kernels(None)
    except UsageError as error:
        raise _NotApplicable("this card has no FP8") from error
    if kernels.is_emulated:
        raise _NotApplicable("this device only emulates FP8")
    return kernels, Fp8Kernels(kernels.target)


@torch.no_grad()
def _as_planned(backend: Backend, kernel: Callable[..., Tensor], *inputs: Any) -> list[Tensor]:
    """A plain call, and a replayed or compiled one: they take their scales in different forms."""
    module, inputs = torch.nn.Module(), tree_map_only(Tensor, lambda each: each.to(backend.device), inputs)
    module.forward = kernel
    fast = backend.inference_graphs(module, 1, False) if backend.lazy else backend.compiled(module)
    return [each(*inputs).cpu() for each in (kernel, fast, fast)]


def _fp8_product(backend: Backend) -> str:
    kernels, emulation = _fp8_kernels(backend)
    hidden, weight = torch.randn(2, 50, 128).bfloat16(), torch.randn(64, 128).bfloat16()
    hidden[:, ::7, 0] = 40  # Beyond both generations' range, so it must saturate.
    actual = _as_planned(backend, kernels.linear(weight.to(backend.device), 2.0**-4, 2.0**-4), hidden)
    return _agree(actual, [emulation.linear(weight, 2.0**-4, 2.0**-4)(hidden).float()] * len(actual), 1e-2)


def _fp8_attention(backend: Backend) -> str:
    kernels, emulation = _fp8_kernels(backend)
    if not kernels.has_attention:
        raise _NotApplicable("this bridge has none")
    mask = (torch.arange(100) < torch.tensor([[100], [37]]))[:, None, None]
    scales = [2.0**-4, 1.0, 2.0**-4, kernels.generation.scale(1, 1, aligned=True)]  # The last as inference has it.
    inputs: Any = *torch.randn(3, 2, 4, 100, 64).bfloat16(), mask, 1 / 8
    actual = _as_planned(backend, kernels.attention(scales), *inputs)
    # The card's softmax is approximate, and so may round a probability the other way.
    return _agree(actual, [emulation.attention(scales)(*inputs).float()] * len(actual), 1e-1)


_NO_REPLAY = "--no_graphs, and in training --use_hpu_graphs_for_inference False or --torch_compile False"
_NO_GRAPHS = "--use_hpu_graphs_for_training False in lazy mode, --torch_compile False in eager mode"
_CHECKS: list[tuple[str, Callable[[Backend], str], str]] = [
    ("attention in fp32", lambda backend: _attention(backend, torch.float32, 2e-3), "USE_FLASH_ATTENTION=0"),
    ("attention in bf16", lambda backend: _attention(backend, torch.bfloat16, 5e-2), "USE_FLASH_ATTENTION=0"),
    ("CTC loss", _ctc, "--use_fused_ctc False"),
    ("FusedAdamW", _adamw, "--use_fused_adam False"),
    ("FusedClipNorm", _clip_norm, "--use_fused_clip_norm False"),
    ("weight gradient of the first convolution", _first_convolutions, "--freeze_feature_encoder True"),
    ("saving the optimizer", _optimizer_state_is_saved, "--hpu_mode lazy, or --save_only_model"),
    ("padded steps equal stock on each clip", _replayed_step_is_exact, _NO_GRAPHS),
    ("repeated steps are random and static", _replayed_step_is_fresh, _NO_GRAPHS),
    ("replayed inference follows its inputs", _replays_follow_their_inputs, _NO_REPLAY),
    ("Whisper's replayed steps choose the best tokens", _replayed_decoding_is_exact, _NO_REPLAY),
    ("FP8 product", _fp8_product, "--dtype bfloat16"),
    ("FP8 attention", _fp8_attention, "USE_FLASH_ATTENTION=0"),
]
