"""FP8 on the card against its emulation on the host."""

import numpy as np
import pytest
import torch

from optimum_gaudi import Transcriber
from optimum_gaudi.backends import CpuBackend
from optimum_gaudi.backends.kernels import Kernels
from optimum_gaudi.errors import UsageError

from ..fp8 import LARGEST, all_in_fp8, calibrated, distance, e4m3, logits_of, measurements_in
from ..helpers import random_batch, write_corpus
from ..whisper import whisper_batch, write_whisper


@pytest.fixture
def target(backend):
    try:
        return backend.fp8_kernels(None).target
    except UsageError:
        pytest.skip("this card has no FP8")


@pytest.fixture(scope="module")
def speech_of_three_lengths(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("fp8"), ["abcd", "dc ab cd", "a b c d"], test_clips=0)


def test_fp8_rounds_to_the_nearest_and_saturates_at_the_generations_limit(backend, target):
    numbers = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    numbers = numbers[(numbers.abs() < 1e30) & (numbers.abs() > 1e-30)][:, None]
    product = backend.fp8_kernels(None).linear(torch.ones(1, 1).bfloat16().to("hpu"), 2.0**-4, 2.0**-4)
    assert product(numbers.to("hpu")).cpu().equal(e4m3(numbers, 2.0**-4, LARGEST[target]))


@pytest.mark.parametrize("kind", ["wav2vec2", "seq2seq"])
def test_fp8_gives_the_emulations_results(
    backend, target, checkpoint, speech_of_three_lengths, tmp_path, kind, monkeypatch
):
    # The CPU's fused kernels round at other places in bf16 than a card does, which FP8 would magnify.
    monkeypatch.setattr(CpuBackend, "kernels", Kernels())
    model = checkpoint if kind == "wav2vec2" else write_whisper(tmp_path / "model", init_std=0.2)
    folder = all_in_fp8(calibrated(model, speech_of_three_lengths, tmp_path / "fp8", "--device=cpu"))

    def transcriber(device, **options):
        wide = Transcriber.from_pretrained(folder, device=device, dtype="bfloat16")
        return Transcriber(wide.model, wide.feature_extractor, wide.tokenizer, **options)

    on_card, wide = transcriber("hpu", dtype="float8"), transcriber("cpu")
    emulated, before = transcriber("cpu", dtype="float8", fp8_target=target), backend.monitor.counters()
    assert "emulated" not in on_card._pipeline.runner.describe(False)
    for seed in range(3):
        inputs = random_batch([8000, 8000 - 1000 * seed], seed=seed) | {"labels": None}
        if kind == "seq2seq":
            batch = whisper_batch([20, 20], seed=seed)
            inputs = {"input_features": batch["input_features"], "decoder_input_ids": batch["labels"]}
        actual, expected, exact = (logits_of(each, inputs)[:, :17] for each in (on_card, emulated, wide))
        # Each last bit of bf16 that differs may turn a rounding to FP8, so they cannot be equal.
        assert distance(actual, expected) < 0.75 * distance(expected, exact) < 0.15
    assert backend.monitor.counters().get("cpu_fallbacks") == before.get("cpu_fallbacks")


def test_fp8_calibration_on_the_card_finds_what_the_host_does(checkpoint, tmp_path):
    corpus = write_corpus(tmp_path / "data", ["abcd", "dc ab cd", "a b cc d"], test_clips=0)  # Lengths that stay uncut.
    card, host = (
        measurements_in(calibrated(checkpoint, corpus, tmp_path / device, "--device", device))
        for device in ("hpu", "cpu")
    )
    assert card["weights"] == host["weights"] and card["layers"].keys() == host["layers"].keys()
    for name, layer in card["layers"].items():
        assert np.allclose(layer["maxima"], host["layers"][name]["maxima"], rtol=0.1)
        assert layer["error"] == pytest.approx(host["layers"][name]["error"], rel=0.3)
