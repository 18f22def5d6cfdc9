"""The emulation's arithmetic, and what calibration measures."""

import copy
import json
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoFeatureExtractor, AutoTokenizer, Wav2Vec2ForCTC, WhisperForConditionalGeneration

from optimum_gaudi import Transcriber, adapt_model, restore_transformers
from optimum_gaudi.backends import CpuBackend
from optimum_gaudi.backends.fp8 import GENERATIONS, Fp8Kernels
from optimum_gaudi.errors import UsageError
from optimum_gaudi.execution.fp8.layers import Fp8Layers
from optimum_gaudi.execution.fp8.measurements import HARM_BUDGET, LINEAR, Layer, Measurements
from optimum_gaudi.execution.fp8.measuring import Measurer
from optimum_gaudi.execution.preparation import Preparation

from ..family import WITH_CTC, case_id
from ..fp8 import LARGEST, all_in_fp8, calibrated, distance, e4m3, logits_of, measurements_in, quant_config
from ..helpers import assert_close, model_pair, random_batch, read_all, tones, write_checkpoint
from ..whisper import whisper_batch, whisper_pair, write_whisper

targets = pytest.mark.parametrize("target", LARGEST)


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setattr(CpuBackend, "has_native_bf16", lambda _: False)


def in_fp8(model, measurements, names, target="gaudi3", aligned=False):
    return Preparation(Fp8Layers(model, Fp8Kernels(target), measurements, names, aligned, ""))(model, model.dtype)


@targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_bf16_number_rounds_to_its_nearest_and_saturates(target, dtype):
    numbers = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    numbers = numbers[numbers.abs() < 1e30].to(dtype)[:, None]
    product = Fp8Kernels(target).linear(torch.ones(1, 1, dtype=dtype), 2.0**-4, 2.0**-4)(numbers)
    assert product.equal(e4m3(numbers, 2.0**-4, LARGEST[target])) and product.max() == LARGEST[target] / 16


@pytest.mark.parametrize(
    ("target", "maximum", "aligned", "free"),
    [
        ("gaudi2", 60, 1, 1),
        ("gaudi2", 61, 16, 2),
        ("gaudi2", 0.01, 2**-8, 2**-12),
        ("gaudi2", 5000, 16, 128),
        ("gaudi3", 113, 2, 2),
        ("gaudi3", 1e6, 128, 2**14),
        ("gaudi3", 0, 1, 1),
    ],
)
def test_scales_round_up_to_those_of_the_generation(target, maximum, aligned, free):
    assert [GENERATIONS[target].scale(maximum, 4, each) for each in (True, False)] == [aligned, free]


@targets
@pytest.mark.parametrize("additive", [False, True])
def test_attention_rounds_its_inputs_and_its_probabilities(target, additive):
    query, key, value = 8 * torch.randn(3, 2, 3, 20, 8)
    mask, scales = (torch.arange(20) < torch.tensor([[20], [7]]))[:, None, None], [2**-4, 1, 2**-4, 2**-8]
    bias = torch.where(mask, torch.randn(2, 3, 20, 20) * additive, -1e9)
    q, k, v = (e4m3(each, scale, LARGEST[target]) for each, scale in zip((query, key, value), scales, strict=False))
    expected = e4m3((q @ k.mT / 128 + bias).softmax(-1), scales[3], LARGEST[target]) @ v
    assert_close(Fp8Kernels(target).attention(scales)(query, key, value, bias if additive else mask, 1 / 128), expected)


def stock_maxima(model, inputs):
    maxima = {}

    def note(name, layer, given):
        maxima[name] = max(maxima.get(name, 0), given[0].abs().max().item())

    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(partial(note, name))
    for each in inputs:
        model(**each)
    return maxima


def test_the_maxima_are_those_of_stock_on_each_clip_alone(checkpoint, corpus, tmp_path):
    found = measurements_in(calibrated(checkpoint, corpus, tmp_path / "out", "--split=all"))
    restore_transformers()
    stock, extract = Wav2Vec2ForCTC.from_pretrained(tmp_path / "out"), AutoFeatureExtractor.from_pretrained(checkpoint)
    clips = read_all(sorted(corpus.glob("*.wav")))
    expected = stock_maxima(stock, [extract(clip, sampling_rate=16_000, return_tensors="pt") for clip in clips])
    linear = {name: layer["maxima"] for name, layer in found["layers"].items() if layer["kind"] == "Linear"}
    assert (len(linear), len(found["layers"]), found["format"]) == (12, 14, 1)
    assert found["audio_seconds"] == pytest.approx(sum(map(len, clips)) / 16_000)
    for name, maxima in linear.items():
        assert maxima == pytest.approx([expected[name], stock.get_submodule(name).weight.abs().max().item()], rel=1e-3)


def test_whispers_decoder_is_measured_on_the_tokens_that_it_writes(corpus, tmp_path):
    model = write_whisper(tmp_path / "model", init_std=0.2)
    found = measurements_in(calibrated(model, corpus, tmp_path / "out", "--split=test", "--language=en"))["layers"]
    restore_transformers()
    stock, extract = WhisperForConditionalGeneration.from_pretrained(model), AutoFeatureExtractor.from_pretrained(model)
    inputs = []
    for clip in read_all(sorted(corpus.glob("*.wav"))[-5:]):
        for window in [clip] if len(clip) <= 16_000 else [clip[:16_000], clip[-16_000:]]:
            features = extract(window, sampling_rate=16_000, return_tensors="pt").input_features
            tokens = stock.generate(features, language="en", return_dict_in_generate=True).sequences[:, :40]
            inputs.append({"input_features": features, "decoder_input_ids": tokens[tokens != 256][None]})
    expected = stock_maxima(stock, inputs)
    assert [name for name in found if "sdpa" in name] == [f"model.encoder.layers.{n}.self_attn.sdpa" for n in (0, 1)]
    assert {name: found[name]["maxima"][0] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_the_harm_of_a_layer_is_the_divergence_that_it_really_causes():
    model = model_pair(hidden_size=32)[1]
    examples = [{"input_values": random_batch([8000], seed=seed)["input_values"]} for seed in range(32)]
    found, audio = Measurer(model)(examples, 16), torch.cat([each["input_values"] for each in examples])
    with torch.no_grad():
        exact, ratios = model(audio).logits.log_softmax(-1), []
        for name, layer in found.layers.items():
            rounded = in_fp8(model, found, [name], aligned=True)(audio).logits.log_softmax(-1)
            divergence = F.kl_div(rounded, exact, log_target=True, reduction="sum")
            ratios.append(layer.harm["gaudi3"] / (divergence / torch.special.entr(exact.exp()).sum()).item())
            assert 0.01 < layer.error["gaudi3"] < 0.2
    assert 0.4 < min(ratios) < max(ratios) < 2 and math.prod(ratios) ** (1 / 14) == pytest.approx(1, abs=0.2)


def test_a_layer_whose_outliers_exceed_gaudi_2s_scales_stays_wide_only_there():
    model = model_pair()[1]
    feed_forward = model.wav2vec2.encoder.layers[0].feed_forward
    with torch.no_grad():
        feed_forward.intermediate_dense.weight *= 20_000
        feed_forward.output_dense.weight /= 50  # So that only its range, not its harm, speaks against it.
    found = Measurer(model)([{"input_values": random_batch([16_000], seed=n)["input_values"]} for n in range(8)], 8)
    name = "wav2vec2.encoder.layers.0.feed_forward.output_dense"
    assert found.layers[name].maxima[0] > 16 * 240
    assert name in found.chosen("gaudi3") and name not in found.chosen("gaudi2") and len(found.chosen("gaudi2")) > 9


def test_a_small_layer_that_does_most_of_the_harm_stays_wide_within_the_budget_too():
    costs = {"body": (0.9, 0.004), "head": (0.01, 0.01), "tiny": (0.001, 0.001)}
    layers = {
        name: Layer(LINEAR, [1, 1], share, {"gaudi2": 0.03}, {"gaudi2": harm}) for name, (share, harm) in costs.items()
    }
    assert Measurements("", 1, layers).chosen("gaudi2") == ["body", "tiny"]


def test_the_budget_buys_the_most_arithmetic_first():
    costs = {"dear": (0.1, 0.5), "large": (0.5, 0.6), "ruinous": (0.3, 9), "small": (0.01, 0.1)}
    layers = {
        name: Layer(LINEAR, [1, 1], share, {"gaudi2": 0.03}, {"gaudi2": harm * HARM_BUDGET})
        for name, (share, harm) in costs.items()
    }
    assert Measurements("", 1, layers).chosen("gaudi2") == ["large", "small"]


@pytest.mark.parametrize("case", WITH_CTC, ids=case_id)
def test_in_the_whole_family_a_clip_does_not_depend_on_its_padding(case):
    model, batch = case.pair()[1], case.batch([9000, 4000])
    clips = [case.inputs(clip) for _, clip in case.clips(batch)]
    found = Measurer(model)(clips, 1)
    narrow = in_fp8(model, found, found.layers)
    with torch.no_grad():
        alone, padded = narrow(**clips[1]).logits[0], narrow(**case.inputs(batch)).logits[1]
        assert distance(padded[: len(alone)], alone) < 0.002 < distance(alone, model(**clips[1]).logits[0]) < 0.2
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())


def test_a_model_in_memory_finds_its_measurements_and_is_refused_once_it_has_learned(checkpoint, corpus, tmp_path):
    folder = all_in_fp8(calibrated(checkpoint, corpus, tmp_path / "out"))
    model, batch = Wav2Vec2ForCTC.from_pretrained(folder), random_batch([6000]) | {"labels": None}
    parts = AutoFeatureExtractor.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    transcriber = Transcriber(model, *parts, dtype="float8")
    assert logits_of(transcriber, batch).equal(logits_of(Transcriber.from_pretrained(folder, dtype="float8"), batch))
    with torch.no_grad():
        model.wav2vec2.encoder.layers[1].attention.q_proj.weight.mul_(2)
    for _ in range(2):
        with pytest.raises(UsageError, match=r"measured on other weights.*optimum-gaudi calibrate"):
            transcriber(tones("abc"))


def test_measuring_adds_up_over_calls_and_works_in_inference_mode(checkpoint, tmp_path, monkeypatch):
    def maxima_after(*calls):
        transcriber = Transcriber.from_pretrained(checkpoint)
        with torch.inference_mode():
            texts = [transcriber(list(map(tones, call))) for call in calls]
        found = json.loads((tmp_path / "stats/model_fp8_measurements.json").read_text())
        return [layer["maxima"] for layer in found["layers"].values()], texts

    plain = Transcriber.from_pretrained(checkpoint)([tones("abc"), tones("dd a")])
    quant_config(monkeypatch, tmp_path, mode="MEASURE")
    together, texts = maxima_after(["abc", "dd a"])
    assert texts == [plain] and together == maxima_after(["abc"], ["dd a"])[0] != maxima_after(["dd a"])[0]


def test_a_model_that_overflows_is_not_measured(tmp_path, monkeypatch):
    quant_config(monkeypatch, tmp_path, mode="MEASURE")
    transcriber = Transcriber.from_pretrained(write_checkpoint(tmp_path / "model"))
    transcriber.model.wav2vec2.encoder.layer_norm.bias.data[0] = math.inf
    with pytest.raises(UsageError, match="infinity or NaN around wav2vec2"):
        transcriber(tones("abc"))
    assert not (tmp_path / "stats").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wav2vec2", "whisper"])
def test_with_the_same_scales_the_linear_layers_equal_neural_compressors(kind, tmp_path):
    inc = pytest.importorskip("neural_compressor.torch.quantization")
    stock, ours = model_pair() if kind == "wav2vec2" else whisper_pair(init_std=0.2, tie_word_embeddings=False)
    inputs = {"input_values": random_batch([9000])["input_values"]}
    if kind == "whisper":
        batch = whisper_batch([9])
        inputs = {"input_features": batch["input_features"], "decoder_input_ids": batch["labels"]}

    def config(mode):
        settings = {"mode": mode, "scale_method": "maxabs_pow2", "use_qdq": "True", "hp_dtype": "fp32"}
        settings |= {"dump_stats_path": str(tmp_path / "m"), "blocklist": {"names": ["lm_head", "feature_projection"]}}
        (tmp_path / "inc.json").write_text(json.dumps(settings))
        return inc.FP8Config.from_json_file(str(tmp_path / "inc.json"))

    with torch.no_grad():
        (measuring := inc.prepare(copy.deepcopy(stock), config("MEASURE")))(**inputs)
        inc.finalize_calibration(measuring)
        theirs = inc.convert(copy.deepcopy(stock), config("QUANTIZE"))(**inputs).logits
        found = Measurer(adapt_model(ours))([inputs], 1)
        actual = in_fp8(ours, found, [name for name, layer in found.layers.items() if layer.kind == LINEAR])(**inputs)
        assert distance(actual.logits, theirs) < 1e-5 and distance(theirs, stock(**inputs).logits) > 0.01
