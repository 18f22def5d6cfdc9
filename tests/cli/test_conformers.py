"""Every command on each conformer."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers

from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main

from ..conformers import Stock, write_conformer
from ..family import BY_ID
from ..helpers import assert_close, finetune, finetune_command, logged_losses, read_all, tones, weights
from ..inference.ctc.frames import ARPA
from ..server.servers import noise, serving
from .test_other_recipes import classify


@pytest.fixture(scope="module", params=["Wav2Vec2Conformer", "Wav2Vec2Bert", "Parakeet"])
def model(request, tmp_path_factory):
    return write_conformer(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        capsys.readouterr()
        assert main(list(map(str, words))) == status
        return capsys.readouterr()[status == 2]

    return command


def rows_of(output):
    return list(map(json.loads, output.splitlines()))


def test_batched_transcripts_are_stocks(model, corpus, run):
    flags = ["--model", model, "--device", "cpu", "--dtype", "float32", "--batch_size", 4]
    rows = rows_of(run("transcribe", corpus, "--format", "jsonl", *flags))
    assert [row["text"] for row in rows] == Stock(model)(read_all(row["audio"] for row in rows))
    assert json.loads(run("evaluate", corpus, "--json", *flags))["wer"] > 0
    assert json.loads(run("check", corpus, "--model", model, "--json"))["clips"] == 19


@pytest.mark.slow
def test_what_was_trained_hears_long_audio_aligns_and_runs_in_eight_bits(model, corpus, tmp_path, run):
    flags = {"max_steps": 250, "learning_rate": 0.01, "mask_time_prob": 0, "freeze_feature_encoder": False}
    finetune(model, corpus, trained := tmp_path / "trained", **flags)
    assert logged_losses(trained)[-1] < 0.1
    options = ["--device", "cpu", "--model"]
    run("calibrate", corpus, *options, trained, "--output", tmp_path / "fp8")
    (tmp_path / "lm").write_text(ARPA)
    searching = [trained, "--lm", tmp_path / "lm", "--lm_weight", 0.1, "--hotwords", "cd"]
    for more in ([trained], [trained, "--dtype", "int8"], [tmp_path / "fp8", "--dtype", "float8"], searching):
        assert json.loads(run("evaluate", corpus, "--split", "train", "--json", *options, *more))["cer"] < 0.1, more

    soundfile.write(talk := tmp_path / "talk.wav", tones(text := "cab dab bad " * 40), 16_000)
    talk.with_suffix(".txt").write_text(text)
    for command in ("transcribe", "align"):
        words = json.loads(run(command, talk, "--format", "jsonl", "--window_seconds", 1.2, *options, trained))["words"]
        assert len(words) > 60 and words[-1]["end"] == pytest.approx(48, abs=0.5)
    assert np.median([abs(word["start"] - 0.4 * n) for n, word in enumerate(words) if word["start"]]) < 0.2


def test_lora_with_a_new_vocabulary(model, corpus, tmp_path, run):
    if model.name.startswith("Parakeet") and transformers.__version__.startswith("4."):
        assert "Keep its vocabulary" in run(*finetune_command(model, corpus, tmp_path, vocabulary="build"), status=2)
        return
    finetune(model, corpus, tmp_path, lora_rank=2, vocabulary="build", learning_rate=0.05, max_steps=3)
    before, after = weights(model), weights(tmp_path)
    changed = [name for name, each in before.items() if "encoder.layers" in name and not each.equal(after[name])]
    assert changed and all(".self_attn." in name for name in changed)
    audio = read_all(sorted(corpus.glob("*.wav"))[:3])
    expected = Stock(tmp_path)(audio)
    for folder in (tmp_path, tmp_path / "checkpoint-3"):
        assert Transcriber.from_pretrained(folder, device="cpu", dtype="float32")(audio) == expected


def test_resuming_is_exact(model, corpus, tmp_path):
    flags = {"max_steps": 4, "save_steps": 2, "mask_time_prob": 0.3, "mask_time_length": 2, "layerdrop": 0.2}
    finetune(model, corpus, tmp_path / "whole", **flags)
    saved = shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / "resumed/checkpoint-2")
    finetune(model, corpus, tmp_path / "resumed", resume_from_checkpoint=saved, **flags)
    assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"), 0)


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_embed_gives_stocks_hidden_states(model, corpus, tmp_path, run, layer):
    flags = ["--layer", layer, "--pool", "none", "--device", "cpu", "--dtype", "float32", "--output", tmp_path]
    run("embed", clip := corpus / "clip01.wav", "--model", model, *flags)
    stock, found = Stock(model), torch.from_numpy(np.load(next(tmp_path.rglob("*.npy"))))
    inputs = stock.extractor(read_all([clip])[0], sampling_rate=16_000, return_tensors="pt")
    assert_close(found, stock.model(**inputs, output_hidden_states=True).hidden_states[layer][0, : len(found)])


def test_the_published_w2v_bert_has_no_head_and_no_vocabulary_and_gets_both(corpus, tmp_path):
    (write_conformer(tmp_path / "ctc", "Wav2Vec2Bert") / "preprocessor_config.json").rename(
        tmp_path / "preprocessor_config.json"
    )
    settings = {"feature_projection_input_dim": 160, "vocab_size": None, "apply_spec_augment": False}
    BY_ID["Wav2Vec2BertModel"].pair(**settings)[0].save_pretrained(tmp_path)
    assert finetune(tmp_path, corpus, tmp_path / "out", add_adapter=True)["eval_loss"] > 0
    config = Stock(tmp_path / "out").model.config
    assert (config.vocab_size, config.add_adapter, config.apply_spec_augment) == (7, True, True)
    assert classify(tmp_path, corpus, tmp_path / "classes")["eval_loss"] > 0


@pytest.mark.slow
def test_the_server_gives_the_commands_text(model, tmp_path, run):
    (tmp_path / "a.wav").write_bytes(audio := noise(9))
    flags = ["--model", model, "--device", "cpu", "--dtype", "float32", "--window_seconds", 4]
    with serving(model, tmp_path, "--window_seconds", 4) as client:
        assert client.transcribe(audio, response_format="text") == run("transcribe", tmp_path / "a.wav", *flags)
