"""int8 on a CPU: its arithmetic against plain formulas, and its independence of the batch."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoFeatureExtractor, AutoTokenizer, Wav2Vec2ForCTC

from optimum_gaudi import Transcriber
from optimum_gaudi.backends.cpu import int8, onednn
from optimum_gaudi.errors import UsageError
from optimum_gaudi.execution import int8_layers
from optimum_gaudi.execution.int8_layers import Int8Layers
from optimum_gaudi.execution.preparation import Preparation

from ..family import WITH_CTC, case_id
from ..fp8 import distance, logits_of
from ..helpers import ARCHITECTURES, ROOT, model_pair, operators_of, random_batch, tones
from ..whisper import whisper_batch, whisper_pair, write_whisper

# Not by the package's own trial product, which a wrong kernel would fail.
pytestmark = pytest.mark.skipif(not onednn.has(torch.float32), reason="needs oneDNN on x86")


def in_int8(model):
    return Preparation(Int8Layers(model))(model, model.dtype)


def swapped(layer, gelu=False):
    return Int8Layers(layer).swap_layer("layer", layer, gelu, torch.float32)


def rounded(rows, step):
    return (rows / step).round() * step


def rounded_weight(layer):
    weight = layer.weight.detach().double()
    row = (weight.mT if weight.ndim == 3 else weight).flatten(1)
    pairs = row.unfold(1, 2, 1).sum(2).abs().amax(1) / int8.largest_pair()
    return rounded(weight, (row.abs().amax(1) / 127).maximum(pairs).view(-1, *[1] * (weight.ndim - 1)))


def frames_of_all_sizes(*shape):
    return torch.randn(shape) * 10.0 ** torch.randint(-6, 6, (*shape[:-1], 1))


def worst_frame(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@torch.no_grad()
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 768, 40), (70, 512, 300), (9, 7, 5)])
def test_products_equal_those_of_the_rounded_numbers(rows, inputs, outputs):
    layer, hidden = torch.nn.Linear(inputs, outputs, bias=False), frames_of_all_sizes(2, rows, inputs)
    hidden[0, 0], layer.weight[0] = 3, 0.1  # Every product at its largest, which a 16-bit sum cannot hold.
    given = hidden.clone()
    expected = F.linear(rounded(hidden.double(), hidden.abs().amax(-1, True) / 127), rounded_weight(layer))
    assert worst_frame(swapped(layer)(hidden), expected) < 1e-3 and hidden.equal(given)
    least, most = hidden.amin(-1, True).clamp(max=0), hidden.amax(-1, True)
    weights = int8.Weights(layer.weight, None, int8.largest_pair())
    expected = F.linear(rounded(hidden.double(), (most.clamp(min=0) - least) / 254), rounded_weight(layer))
    assert worst_frame(weights.times(int8.asymmetric(hidden, least, most, hidden)), expected) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("instructions", ["AVX2", "AVX512_CORE"])
def test_they_do_so_without_vnni(instructions):
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "rounded_numbers or window"]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}, capture_output=True
    )
    assert result.returncode == 0 and b"passed" in result.stdout, result.stdout.decode()


@torch.no_grad()
@pytest.mark.parametrize(("taps", "stride", "length"), [(3, 2, 3), (3, 2, 100), (2, 2, 101), (5, 3, 64)])
def test_each_window_of_a_convolution_has_its_own_scale(monkeypatch, taps, stride, length):
    monkeypatch.setattr(int8_layers, "_WINDOWS_PER_PASS", 14)
    layer, hidden = torch.nn.Conv1d(32, 16, taps, stride, bias=False), frames_of_all_sizes(2, length, 32).mT
    windows = hidden.double().unfold(2, taps, stride).transpose(1, 2).flatten(2)
    step = (windows.amax(-1, True) - windows.amin(-1, True)) / 254
    assert worst_frame(swapped(layer)(hidden).mT, rounded(windows, step) @ rounded_weight(layer).flatten(1).T) < 2e-3


@torch.no_grad()
def test_silence_gives_the_bias_and_nan_stays_in_its_frame():
    layer, hidden = torch.nn.Linear(8, 4), torch.zeros(3, 8)
    layer.weight[1], hidden[2, 3] = 0, torch.nan
    output = swapped(layer)(hidden)
    assert output[:2].equal(layer.bias.expand(2, -1)) and output[2].isnan().all()


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", WITH_CTC, ids=case_id)
def test_the_whole_family_stays_close_to_stock(case, dtype):
    (stock, ours), batch = case.pair(), case.batch([9000, 4000, 0])
    logits = in_int8(ours.to(dtype))(**case.inputs(batch)).logits
    for row, clip in case.clips(batch):
        expected = stock(**case.inputs(clip)).logits[0]
        assert 0.001 < distance(logits[row, : len(expected)], expected) < 0.1


@torch.no_grad()
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_every_architecture_and_activation(architecture, activation):
    stock, ours = model_pair(**ARCHITECTURES[architecture], hidden_act=activation, feat_extract_activation=activation)
    audio = random_batch([50_000])["input_values"]
    assert 0.001 < distance(in_int8(ours.bfloat16())(audio).logits, stock(audio).logits) < 0.1


@torch.no_grad()
def test_whisper_stays_close_to_stock():
    (stock, ours), batch = whisper_pair(init_std=0.2), whisper_batch([9, 9])
    assert 0.001 < distance(in_int8(ours)(**batch).logits, stock(**batch).logits) < 0.06


@pytest.mark.parametrize("kind", ["wav2vec2", "whisper"])
def test_a_text_does_not_depend_on_its_batch_and_auto_is_not_int8(checkpoint, tmp_path, kind):
    model = checkpoint if kind == "wav2vec2" else write_whisper(tmp_path, max_target_positions=20)
    clips = [tones("abcd dcb"[: 2 + n % 7] * (1 + 3 * n * (kind == "wav2vec2"))) * 0.7**n for n in range(8)]
    load = partial(Transcriber.from_pretrained, model, device="cpu", temperature=0.5 if kind == "whisper" else None)
    alone, batched = (load(dtype="int8", batch_size=n) for n in (1, 8))
    with torch.inference_mode():
        texts = batched(clips)
    assert texts == alone(clips) == batched(clips)
    assert "onednn::qlinear_pointwise" in operators_of(lambda: alone(clips[0]))
    assert "onednn::qlinear_pointwise" not in operators_of(lambda: load()(clips[0]))


def test_the_callers_model_stays_whole_and_its_copy_follows_it(checkpoint):
    model, batch = Wav2Vec2ForCTC.from_pretrained(checkpoint), random_batch([6000]) | {"labels": None}
    parts = AutoFeatureExtractor.from_pretrained(checkpoint), AutoTokenizer.from_pretrained(checkpoint)
    transcriber = Transcriber(model, *parts, dtype="int8")
    before = logits_of(transcriber, batch)
    model(**batch).logits.square().sum().backward()
    torch.optim.Adam(model.parameters(), 0.03).step()
    after = logits_of(transcriber, batch)
    assert distance(after, model(**batch).logits) < 0.06 and distance(after, before) > 0.3
    get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(UsageError, match="q_proj has LoRA or a hook, so it cannot run in int8"):
        transcriber(tones("ab"))


@torch.no_grad()
def test_a_huge_channel_with_small_weights_does_not_drown_the_others():
    layer, hidden = torch.nn.Linear(256, 64, bias=False), torch.randn(50, 256)
    hidden[:, 7] *= 100
    layer.weight[:, 7] /= 100
    found = int8_layers.Int8Layers(layer).swap_layer("", layer, True, torch.float32)(hidden)
    assert (found - F.gelu(layer(hidden))).norm() < 0.04 * F.gelu(layer(hidden)).norm()


@pytest.mark.skipif(not int8.prefers_fbgemm(), reason="only without VNNI")
@pytest.mark.parametrize("rows", [(1,), (3, 5), (2, 200)])
def test_a_decoders_kernel_gives_the_same_products(rows):
    weight, hidden = torch.randn(70, 96), frames_of_all_sizes(*rows, 96)
    weight[0], hidden[0] = 0.1, 3
    least, most = hidden.amin(-1, True).clamp(max=0), hidden.amax(-1, True)
    for frames in (int8.symmetric(hidden, hidden.clone()), int8.asymmetric(hidden, least, most, hidden.clone())):
        found, expected = (int8.Weights(weight, None, 126, few).times(frames) for few in (True, False))
        assert worst_frame(found, expected) < 1e-5
