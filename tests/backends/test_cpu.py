"""The CPU's fused kernels against the plain ones."""

import peft
import pytest
import torch
import torch.nn.functional as F

from optimum_gaudi import Transcriber
from optimum_gaudi.backends import CpuBackend, KernelOptions, select_backend
from optimum_gaudi.backends.cpu import onednn

from ..family import CASES, case_id
from ..helpers import ARCHITECTURES, assert_close, clips_of, model_pair, random_batch

needs_onednn = pytest.mark.skipif(not onednn.has(torch.float32), reason="needs oneDNN on x86")
needs_bf16 = pytest.mark.skipif(not onednn.has(torch.bfloat16), reason="needs oneDNN's bf16")


def operators_of(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return {event.key for event in profile.key_averages()}


@pytest.mark.parametrize("case", CASES, ids=case_id)
@pytest.mark.parametrize("keeping", [False, True])
def test_without_gradients_every_model_still_equals_stock_on_each_clip(case, keeping, monkeypatch):
    monkeypatch.setattr(CpuBackend, "frames_per_pass", 7 if keeping else 70)
    (stock, ours), batch = case.pair(), case.batch([9000, 5500, 7300], 10_000)
    name = {"Model": "last_hidden_state", "ForPreTraining": "projected_states"}.get(case.head, "logits")
    with torch.no_grad(), select_backend("cpu").keeping({}) if keeping else torch.no_grad():
        actual = ours(**batch)[name]
    for row, clip in case.clips(batch):
        expected = stock(**clip)[name][0].detach()
        assert_close(actual[row, : len(expected)], expected)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_frozen_feature_encoder_in_pieces_leaves_loss_and_gradients_alone(name, monkeypatch):
    monkeypatch.setattr(CpuBackend, "frames_per_pass", 5)
    (stock, ours), batch = model_pair(**ARCHITECTURES[name]), random_batch([6000, 4100])
    ours.train().freeze_feature_encoder()
    ours(**batch).loss.backward()
    (sum(stock(**clip).loss for clip in clips_of(batch)) / 2).backward()
    assert_close(*(model.wav2vec2.feature_projection.projection.weight.grad for model in (ours, stock)), 3e-4)


@needs_onednn
def test_the_fused_kernels_run_and_give_way_where_they_are_missing(checkpoint, monkeypatch):
    transcribe, audio = Transcriber.from_pretrained(checkpoint, device="cpu", dtype="float32"), torch.randn(9000)
    text = transcribe(audio)
    assert {"mkldnn::_linear_pointwise", "mkldnn::_convolution_pointwise"} <= operators_of(lambda: transcribe(audio))
    monkeypatch.setattr(onednn, "has", lambda _: False)
    assert transcribe(audio) == text and "mkldnn::_linear_pointwise" not in operators_of(lambda: transcribe(audio))


def test_changed_weights_lora_and_hooks_are_not_hidden_by_kept_weights(checkpoint):
    transcriber, audio = Transcriber.from_pretrained(checkpoint, device="cpu", dtype="float32"), torch.randn(9000)
    model, texts = transcriber.model, [transcriber(audio)]

    def check():
        texts.append(transcriber(audio))
        assert texts[-2] != texts[-1] == Transcriber(model, transcriber.feature_extractor, transcriber.tokenizer)(audio)

    model.wav2vec2.encoder.layers[0].attention.v_proj.weight.data.neg_()
    check()
    model.wav2vec2.feature_extractor.conv_layers[2].conv.register_forward_hook(lambda _, __, output: -output)
    check()
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["v_proj"], lora_alpha=99, init_lora_weights=False), model
    )
    check()


@needs_bf16
def test_bf16_attention_stays_precise_when_the_keys_share_a_large_part():
    """As they do in wav2vec2-base-960h, whose scores would be rounded by whole units."""
    query, key, value = torch.randn(3, 1, 2, 80, 16).bfloat16()
    key += 100 * torch.randn(16).bfloat16()
    exact = F.scaled_dot_product_attention(query.double(), key.double(), value.double())
    ours = select_backend("cpu").attention(query, key, value, None, 0.0, None, False, KernelOptions())
    assert (ours - exact).norm() < 0.02 * exact.norm()


@needs_bf16
@pytest.mark.parametrize("mask", [None, "keys", "additive"])
def test_bf16_attention_and_its_gradients_are_as_close_to_float64_as_torchs(mask, monkeypatch):
    monkeypatch.setattr("optimum_gaudi.backends.cpu.attention._SCORES", 2 * 70 * 90)
    inputs = [torch.randn(2, 3, length, 8).bfloat16() for length in (70, 90, 90, 70)]
    masks = {
        "keys": (torch.arange(90) < torch.tensor([[90], [31]]))[:, None, None],
        "additive": torch.randn(2, 3, 70, 90).bfloat16(),
    }
    given = masks.get(mask)

    def result(attend, dtype):
        *leaves, incoming = (tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs)
        output = attend(*leaves, given.to(dtype) if mask == "additive" else given)
        return output.grad_fn.name(), [
            each.double() for each in (output, *torch.autograd.grad(output, leaves, incoming))
        ]

    name, ours = result(
        lambda *args: select_backend("cpu").attention(*args, 0.0, None, False, KernelOptions()), torch.bfloat16
    )
    (_, torchs), (_, exact) = (
        result(F.scaled_dot_product_attention, dtype) for dtype in (torch.bfloat16, torch.float64)
    )
    assert "Recomputing" in name
    for mine, theirs, truth in zip(ours, torchs, exact, strict=True):
        assert (mine - truth).norm() < min(4 * (theirs - truth).norm(), 0.02 * truth.norm())
