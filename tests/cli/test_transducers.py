"""The commands with tiny transducers."""

import json

import numpy as np
import pytest
import soundfile

from optimum_gaudi import Transcriber, evaluate
from optimum_gaudi.cli import main

from ..helpers import finetune, finetune_command, logged_losses, read_all, tones, weights, write_corpus
from ..server.servers import noise, serving
from ..transducers import KINDS, Stock, needs_transducers, write_transducer

pytestmark = needs_transducers


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_transducer(tmp_path_factory.mktemp("tdt"), encoder={"subsampling_factor": 4})


def run(*words):
    assert main([*map(str, words), "--device", "cpu"]) == 0


@pytest.mark.parametrize("kind", KINDS)
def test_finetuning_learns_and_saves_a_checkpoint_that_stock_decodes_alike(kind, corpus, tmp_path):
    model = write_transducer(tmp_path / "model", kind, encoder={"subsampling_factor": 4})
    flags = {"max_steps": 12, "learning_rate": 0.02, "logging_steps": 4, "speed_factors": 1.1}
    results = finetune(model, corpus, out := tmp_path / "out", **flags)
    assert logged_losses(out)[-1] < 0.8 * logged_losses(out)[0]
    stock, audio = Stock(out, kind), read_all(sorted(corpus.glob("*.wav")))
    assert Transcriber.from_pretrained(out, dtype="float32", vad=False)(audio) == list(map(stock, audio))
    assert stock.processor.decoder_type == kind.lower()
    assert evaluate(out, corpus, dtype="float32", vad=False)["wer"] == results["eval_wer"]


def test_lora_changes_only_its_layers_and_its_own_folder_loads(model, corpus, tmp_path):
    finetune(model, corpus, tmp_path, lora_rank=2, learning_rate=0.05, gradient_checkpointing=True)
    before, after = weights(model), weights(tmp_path)
    assert {name.split(".")[-2] for name in before if not before[name].equal(after[name])} == {"q_proj", "v_proj"}
    merged, apart = (Transcriber.from_pretrained(x)(corpus / "clip02.wav") for x in (tmp_path, tmp_path / "adapter"))
    assert merged == apart


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [("abz", {}, "A transducer keeps its vocabulary"), ("ab", {"vocabulary": "build"}, "--vocabulary")],
)
def test_finetuning_refuses_another_vocabulary(model, tmp_path, capsys, text, flags, message):
    corpus = write_corpus(tmp_path / "data", [text] * 4, test_clips=0)
    assert main(finetune_command(model, corpus, tmp_path / "out", device="cpu", **flags)) == 2
    assert message in capsys.readouterr().err


def test_check_plans_with_its_labels(model, tmp_path, capsys):
    corpus = write_corpus(tmp_path, ["ab", "cab dab", "abz"], test_clips=0)
    main(["check", str(corpus), "--model", str(model), "--json"])
    assert json.loads(capsys.readouterr().out)["unknown_characters"] == {"z": 1}


def test_subtitles_speakers_shards_and_embeddings(model, corpus, tmp_path, capsys):
    voice, other, pause = tones("ab cab dab bad"), np.random.default_rng(0).normal(0, 0.1, 22_400), np.zeros(40_000)
    soundfile.write(call := tmp_path / "call.wav", np.stack([np.r_[voice, pause], np.r_[pause, other]], 1), 16_000)
    run("transcribe", call, "--model", model, "--speakers", "channels", "--format", "jsonl")
    first, second = (row := json.loads(capsys.readouterr().out))["segments"]
    assert first["speaker"] != second["speaker"] and first["end"] <= 1.4 < 2.45 <= second["start"]
    run("transcribe", call, "--model", model, "--speakers", "channels", "--format", "srt")
    assert "-->" in (cues := capsys.readouterr().out) and row["words"][0]["word"][:20] in cues

    run("transcribe", corpus, "--model", model, "--output", tmp_path / "whole.jsonl", "--batch_size", 1)
    for shard in ("0/2", "1/2"):
        run("transcribe", corpus, "--model", model, "--output", tmp_path / "parts", "--shard", shard, "--batch_size", 1)
    assert main(["merge", str(tmp_path / "parts"), "--output", str(tmp_path / "merged.jsonl")]) == 0
    assert (tmp_path / "merged.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()
    run("embed", call, "--model", model, "--output", tmp_path / "vectors")
    assert np.load(next((tmp_path / "vectors").glob("*.npy"))).shape == (16,)


def test_a_calibrated_checkpoint_runs_its_encoder_in_fp8(model, corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("optimum_gaudi.execution.fp8.measurements.HARM_BUDGET", 1e9)
    run("calibrate", corpus, "--model", model, "--output", tmp_path / "fp8", "--clips", 3, "--json")
    report = json.loads(capsys.readouterr().out)
    assert all(layer["name"].startswith("encoder.") and layer["harm"] > 0 for layer in report["layers"])
    narrow, wide = (Transcriber.from_pretrained(tmp_path / "fp8", dtype=each) for each in ("float8", "bfloat16"))
    assert narrow.transcribe(corpus / "clip02.wav").words != wide.transcribe(corpus / "clip02.wav").words


@pytest.mark.slow
def test_the_server_gives_a_transcribers_words_and_says_what_it_did_not_use(model, tmp_path):
    transcriber, audio = Transcriber.from_pretrained(model, dtype="float32"), noise(3)
    with serving(model, tmp_path) as client:
        reply = client.post(audio, response_format="verbose_json", language="en", keywords="dd ab").json()
        assert reply["text"] == transcriber(audio, hotwords="dd ab") != transcriber(audio)
        assert reply["segments"] and reply["warnings"] == ["A transducer takes no language, so it was not used."]
        *deltas, done = client.transcribe(long := noise(70), stream=True)
        assert len(deltas) > 1 and "".join(each.delta for each in deltas) == done.text == transcriber(long)
        assert client.post(audio, "/v1/audio/translations").status_code == 400
