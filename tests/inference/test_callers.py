"""What Python callers hold, and how they call."""

import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pytest

import optimum_gaudi
from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main

from ..data.test_corpus import wav
from ..helpers import tones
from ..whisper import write_whisper

AUDIO = tones("ab cd dab")


@pytest.fixture(scope="module")
def transcriber(checkpoint):
    return Transcriber.from_pretrained(checkpoint, dtype="float32")


@pytest.mark.parametrize("kind", ["whisper", "generate", "ctc"])
def test_each_thread_gets_its_own_text(transcriber, tmp_path, kind):
    options = {"dtype": "float32", "temperature": 0.5}
    call = transcriber if kind == "ctc" else Transcriber.from_pretrained(write_whisper(tmp_path), **options)
    clips = [tones(letter * 9) * gain for letter in " abcd" for gain in (1, 0.01)] + [AUDIO, AUDIO[::-1]]
    if kind == "generate":
        clips = [
            call.feature_extractor(clip, sampling_rate=16_000, return_tensors="pt").input_features for clip in clips
        ]
        model, call = call.model, lambda features: str(model.generate(features).tolist())
    alone = list(map(call, clips))
    assert len(set(alone)) > 1
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, clips * 2)) == alone * 2


def test_bytes_and_files_are_transcribed_and_stay_usable(transcriber, tmp_path):
    (tmp_path / "a.wav").write_bytes(content := wav(AUDIO))
    (written := io.BytesIO()).write(content)
    with (tmp_path / "a.wav").open("rb") as file:
        file.read(4)
        forms = [content, bytearray(content), memoryview(content), written, file]
        forms += [{"bytes": content, "path": "gone.wav"}, {"bytes": None, "path": str(tmp_path / "a.wav")}]
        assert transcriber(forms) == list(map(transcriber, forms)) == [transcriber(AUDIO)] * len(forms)
        assert (file.read(), written.tell()) == (content[4:], len(content))
    with pytest.raises(ValueError, match="Pass a file that is open"):
        transcriber(file)
    with (tmp_path / "a.wav").open() as text, pytest.raises(ValueError, match="mode 'rb'"):
        transcriber(text)
    with pytest.raises(ValueError, match="Cannot decode Clip 0"):
        transcriber(b"no audio")


@pytest.mark.parametrize("name", ["-", "a pipe"])
def test_standard_input_is_transcribed(transcriber, checkpoint, monkeypatch, capsys, name):
    reading, writing = os.pipe()
    os.write(writing, wav(AUDIO[:8000]))
    os.close(writing)
    with open(reading) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert (
            main(
                [
                    "transcribe",
                    name if name == "-" else f"/dev/fd/{reading}",
                    f"--model={checkpoint}",
                    "--dtype=float32",
                ]
            )
            == 0
        )
    assert capsys.readouterr().out == transcriber(AUDIO[:8000]) + "\n"


@pytest.mark.parametrize(
    "form", [np.ndarray.tolist, list, np.float32, np.int32, lambda samples: (samples * 1.0).tolist()], ids=range(5)
)
def test_16_bit_samples_are_as_loud_in_any_container(transcriber, monkeypatch, form):
    samples, heard = (AUDIO * 2**15).astype(np.int16), []
    monkeypatch.setattr("optimum_gaudi.models.frontend.normalize", lambda waveform: heard.append(waveform) or waveform)
    assert transcriber(form(samples)) == transcriber(samples)
    np.testing.assert_array_equal(*heard)


def test_a_datasets_transform_is_what_counts(transcriber):
    stored = datasets.Dataset.from_list([{"audio": {"bytes": wav(tones("dddd")), "path": "a.wav"}, "text": "wrong"}])
    said = transcriber(AUDIO)
    fixed = stored.with_transform(lambda rows: {"audio": [{"array": AUDIO, "sampling_rate": 16_000}], "text": [said]})
    assert transcriber(fixed) == [said]
    assert optimum_gaudi.evaluate(transcriber, datasets.DatasetDict(test=fixed))["wer"] == 0
    text_only = stored.with_transform(lambda rows: {"text": ["right"]}, columns=["text"], output_all_columns=True)
    assert optimum_gaudi.evaluate(transcriber, text_only)["worst"][0]["reference"] == "right"


def test_finetune_takes_the_flags_of_the_device(checkpoint, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    flags = {"max_steps": 1, "report_to": "none", "hpu_mode": "eager", "recipe_cache_dir": tmp_path / "recipes"}
    assert optimum_gaudi.finetune(checkpoint, corpus, tmp_path, device="cpu", **flags)["train_samples"] == 14
    with pytest.raises(ValueError, match="tpu"):
        optimum_gaudi.finetune(checkpoint, corpus, tmp_path, device="tpu")
