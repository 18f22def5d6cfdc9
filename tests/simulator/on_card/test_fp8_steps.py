"""What FP8 asks of the card, counted."""

import numpy as np
import pytest
import torch
from habana_frameworks.torch.hpex.kernels import fp8_fused_sdpa
from simulated_gaudi.card import DocumentedError, UnverifiedError, watch
from simulated_gaudi.settings import GENERATION, is_lazy

from optimum_gaudi import Transcriber
from optimum_gaudi.backends.fp8 import Fp8Kernels
from optimum_gaudi.errors import UsageError

from ...fp8 import all_in_fp8, calibrated, distance, logits_of, quant_config
from ...helpers import random_batch, tones
from ...whisper import whisper_batch, write_whisper

GRAPH, TARGET = "capture" if is_lazy() else "dynamo_graph", GENERATION.lower()
ATTENTION = "fp8_sdpa_recomp_fwd"
has_fp8 = pytest.mark.skipif(GENERATION == "GAUDI", reason="needs FP8")


@pytest.fixture(scope="module", params=["wav2vec2", "seq2seq"])
def folder(request, checkpoint, corpus, tmp_path_factory):
    home = tmp_path_factory.mktemp("fp8")
    model = checkpoint if request.param == "wav2vec2" else write_whisper(home / "model", init_std=0.2)
    return all_in_fp8(calibrated(model, corpus, home / "fp8", "--clips=2", "--device=cpu"))


def one_try(folder):
    return {"temperature": 0} if (folder / "generation_config.json").exists() else {}


@has_fp8
def test_fp8_captures_nothing_after_warm_up_and_reads_no_weights(folder):
    seen = {}
    for dtype in ("float8", "bfloat16") if is_lazy() else ("float8",):
        transcriber = Transcriber.from_pretrained(folder, dtype=dtype, **one_try(folder))
        with watch() as first:
            transcriber([np.random.randn(16_000)] * 2)
        with watch() as seen[dtype]:
            for lengths in ([5000, 777], [12_345, 9000]):
                transcriber([np.random.randn(length) for length in lengths])
        assert first[GRAPH] > 0 == first["fallback"]
    later = seen["float8"]  # Whisper also reads each of the 4 clips' language.
    assert [later[name] for name in (GRAPH, "recipe", "uncaptured", "fallback")] == [0] * 4
    assert later["aligned product"] == later["fp8_gemm_v2"] > later[ATTENTION] > 0
    assert (
        later["host_read"] <= 12 + 4 * bool(one_try(folder))
        and later["cast_to_fp8_v2"] == later["fp8_gemm_v2"] + 3 * later[ATTENTION]
    )


@has_fp8
def test_fp8_in_fp32_gives_the_emulations_very_logits_and_text(folder, monkeypatch):
    def results(device, **options):
        wide = Transcriber.from_pretrained(folder, device=device, dtype="float32")
        transcriber = Transcriber(wide.model, wide.feature_extractor, wide.tokenizer, **options, **one_try(folder))
        inputs = whisper_batch([20, 9]) if wide.model.config.is_encoder_decoder else random_batch([8000, 8000])
        return logits_of(transcriber, inputs), transcriber([tones("abcd dab"), tones("ca")])

    monkeypatch.setenv("USE_FLASH_ATTENTION", "0")  # FP8 attention gives bf16, whatever the model's dtype.
    monkeypatch.setattr(Fp8Kernels, "has_attention", False)
    logits, texts = results("cpu", dtype="float8", fp8_target=TARGET)
    assert distance(logits, results("cpu")[0]) > 0.01
    with watch() as seen:
        for graphs in (True, False):
            actual = results("hpu", dtype="float8", graphs=graphs)
            assert distance(actual[0], logits) < 1e-5 and actual[1] == texts
    assert seen["fp8_gemm_v2"] > 0 == seen[ATTENTION]


@has_fp8
@pytest.mark.skipif(not is_lazy(), reason="only lazy mode changes the class of parameters")
@pytest.mark.parametrize(("device", "dtype"), [("hpu", "float8"), ("cpu", "int8")])
def test_fp8_and_int8_take_a_model_that_was_moved_twice(folder, device, dtype):
    once, twice = (Transcriber.from_pretrained(folder, device=device, dtype="float32") for _ in range(2))
    twice.model.to(device).to(torch.float32)
    assert {type(each).__name__ for each in twice.model.parameters()} == {"HabanaParameterWrapper"}
    for parameter in once.model.parameters():
        parameter.__class__ = torch.nn.Parameter
    inputs = whisper_batch([20, 9]) if once.model.config.is_encoder_decoder else random_batch([8000, 8000])
    expected, actual = (
        logits_of(Transcriber(each.model, each.feature_extractor, each.tokenizer, dtype=dtype), inputs)
        for each in (once, twice)
    )
    assert actual.equal(expected) and distance(actual, logits_of(once, inputs)) > 1e-3


def test_fp8_is_measured_in_a_few_shapes(checkpoint, tmp_path, monkeypatch):
    quant_config(monkeypatch, tmp_path, mode="MEASURE")
    engine = Transcriber.from_pretrained(checkpoint, graphs=False)._pipeline
    inputs = engine.unpadded_inputs([(None, np.ones(length, np.float32)) for length in range(6400, 25_600, 333)])
    assert {each["input_values"].shape[1] for each in inputs} == {6400, 9600, 12_800, 19_200}


@has_fp8
def test_fp8_of_another_generation_and_int8_are_refused(checkpoint):
    with pytest.raises(UsageError, match=f"this card is a {TARGET}"):
        Transcriber.from_pretrained(checkpoint, dtype="float8", fp8_target="gaudi3" if TARGET == "gaudi2" else "gaudi2")
    with pytest.raises(UsageError, match="int8 runs on a CPU"):
        Transcriber.from_pretrained(checkpoint, dtype="int8")


@pytest.mark.skipif(GENERATION != "GAUDI", reason="needs a first-generation card")
def test_fp8_is_refused_on_the_first_generation(folder):
    with pytest.raises(UsageError, match=r"FP8 needs a Gaudi 2 or 3.*--device cpu"):
        Transcriber.from_pretrained(folder, dtype="float8")


@has_fp8
def test_fp8_rules_of_the_simulated_card():
    ops, one = torch.ops.hpu, torch.tensor(1.0).to("hpu")
    narrow, largest = ops.cast_to_fp8_v2(
        torch.tensor([[17.0, 19, -1000]]).to("hpu"), one, False, True, torch.float8_e4m3fn
    )
    assert ops.cast_from_fp8(narrow, 2.0, torch.float32).tolist() == [[32, 40, -480 if TARGET == "gaudi2" else -896]]
    assert largest.item() == 1000
    if TARGET == "gaudi2":
        with pytest.raises(UnverifiedError, match="above 240"):
            ops.cast_from_fp8(torch.tensor([256.0]).to(torch.float8_e4m3fn).to("hpu"), one, torch.float32)
    rows, names = narrow.view(1, 1, 1, 3), ("d_scale_q", "d_scale_k", "d_scale_v", "q_scale_s", "d_scale_s")
    for scale, error, message in ((1.0, RuntimeError, "schema"), (one, UnverifiedError, "of shape")):
        with pytest.raises(error, match=message):
            fp8_fused_sdpa(rows, rows, rows, recompute=True, **dict.fromkeys(names, scale))
    if not is_lazy():
        with pytest.raises(DocumentedError, match="aligned float scales"):
            ops.fp8_gemm_v2(narrow, False, narrow, True, None, torch.float32, 1.0, 16.0)
