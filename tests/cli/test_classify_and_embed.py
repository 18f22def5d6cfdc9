"""`classify`, `embed` and a classifier's `evaluate`, against stock transformers on each clip alone."""

import json
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch
from transformers import (
    HubertModel,
    Wav2Vec2FeatureExtractor,
    Wav2Vec2ForCTC,
    Wav2Vec2ForPreTraining,
    Wav2Vec2ForSequenceClassification,
    WavLMForXVector,
)

import optimum_gaudi
from optimum_gaudi.cli import main

from ..helpers import assert_close, frames_in, stock_model
from ..whisper import write_whisper

NAMES = {0: "Yes", 1: "no", 2: "may\tbe"}
SPEAKER = {"tdnn_dim": [8] * 5, "xvector_output_dim": 6}
LENGTHS = [9000, 20_000, 8000, 13_333, 8000, 31_000, 7000]


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for n, length in enumerate(LENGTHS):
        samples = 0.3 * np.sin(np.arange(length) * (0.02 + n**2 / 16)) + np.random.normal(0, 0.01, length)
        soundfile.write(folder / f"{n}.wav", samples, 16_000)
    return folder


@pytest.fixture
def saved(tmp_path):
    """Saves a stock model, and gives its output for a file or for samples."""

    def save(model_class, **overrides):
        model, extractor = stock_model(model_class, **overrides), Wav2Vec2FeatureExtractor()
        model.save_pretrained(tmp_path / "model")
        extractor.save_pretrained(tmp_path / "model")

        @torch.no_grad()
        def hear(audio, part=lambda model: model, **keywords):
            samples = audio if isinstance(audio, np.ndarray) else soundfile.read(audio)[0]
            return part(model)(extractor(samples, sampling_rate=16_000, return_tensors="pt").input_values, **keywords)

        return hear

    return save


@pytest.fixture
def run(tmp_path, capsys):
    def command(*words, status=0):
        flags = ["--model", tmp_path / "model", "--device", "cpu", "--dtype", "float32"]
        assert main(list(map(str, [words[0], *flags, *words[1:]]))) == status
        output = capsys.readouterr()
        return output.err if status == 2 else output.out

    return command


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


def arrays_in(folder):
    rows = rows_of((folder / "index.jsonl").read_text())
    arrays = {row["audio"]: torch.from_numpy(np.load(folder / row["file"])) for row in rows}
    assert [(row["format"], row["shape"]) for row in rows] == [(1, list(each.shape)) for each in arrays.values()]
    return arrays


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_classify_gives_stocks_scores(saved, run, data, problem_type):
    stock = saved(Wav2Vec2ForSequenceClassification, id2label=NAMES, problem_type=problem_type)
    rows = rows_of(run("classify", data, "--format", "jsonl", "--batch_size", 4, "--top_k", 2))
    assert [row["duration"] for row in rows] == [length / 16_000 for length in LENGTHS]
    for row in rows:
        logits = stock(row["audio"]).logits[0]
        scores, classes = (logits.sigmoid() if problem_type else logits.softmax(0)).topk(2)
        assert [each["label"] for each in row["labels"]] == [NAMES[each] for each in classes.tolist()]
        assert_close(torch.tensor([each["score"] for each in row["labels"]]), scores)
    cells = run("classify", data).splitlines()[0].split("\t")
    assert len(cells) == 7 and cells[:2] == [rows[0]["id"], " ".join(rows[0]["label"].split())]


def test_a_long_clip_gets_the_mean_of_its_windows_logits(saved, run, data):
    stock, samples = saved(Wav2Vec2ForSequenceClassification), soundfile.read(data / "5.wav")[0]
    (row,) = rows_of(run("classify", data / "5.wav", "--window_seconds", 1, "--format", "jsonl"))
    logits = [stock(samples[start : start + 16_000]).logits[0] for start in (0, 9920, 15_040)]
    assert row["labels"][0]["score"] == pytest.approx(float((sum(logits) / 3).softmax(0).max()), abs=1e-4)


def test_evaluate_gives_accuracy_and_confusions(saved, run, data, tmp_path, caplog):
    stock, said = saved(Wav2Vec2ForSequenceClassification, id2label=NAMES), ["Yes", "no"] * 3 + ["other"]
    (data / "metadata.csv").write_text(
        "file_name,kind\n" + "".join(f"{n}.wav,{x.upper()}\n" for n, x in enumerate(said))
    )
    heard = [NAMES[int(stock(data / f"{n}.wav").logits.argmax())] for n in range(7)]
    pairs = Counter(zip([*said[:6], "OTHER"], heard, strict=True))
    flags = ["--label_column_name", "kind"]
    result = json.loads(run("evaluate", data, *flags, "--json", "--output", tmp_path / "rows.jsonl"))
    assert 0 < result["accuracy"] == sum(pairs[name, name] for name in NAMES.values()) / 7
    confusions = {(each["reference"], each["label"]): each["clips"] for each in result["confusions"]}
    assert confusions == {pair: count for pair, count in pairs.items() if pair[0] != pair[1]}
    assert [row["label"] for row in rows_of((tmp_path / "rows.jsonl").read_text())] == heard
    assert "does not know the labels OTHER" in caplog.text.replace("'", "")
    assert f"Accuracy {result['accuracy']:.2%} on 7 clips" in run("evaluate", data, *flags)
    assert optimum_gaudi.evaluate(tmp_path / "model", data, label_column_name="kind")["clips"] == 7


def test_embed_gives_stocks_speaker_vectors_and_refuses_a_scrap(saved, run, data, tmp_path, caplog):
    stock = saved(WavLMForXVector, **SPEAKER)
    soundfile.write(data / "scrap.wav", np.ones(3000) / 9, 16_000)
    run("embed", data, "--output", tmp_path / "out", "--batch_size", 4, status=1)
    arrays = arrays_in(tmp_path / "out")
    assert len(arrays) == 7 and "too little for this model" in caplog.text
    for path, array in arrays.items():
        assert_close(array, stock(path).embeddings[0], 1e-3)


@pytest.mark.parametrize(
    ("model_class", "overrides", "layer", "pool"),
    [
        (Wav2Vec2ForCTC, {}, 0, "none"),
        (Wav2Vec2ForCTC, {"do_stable_layer_norm": True}, 1, "none"),
        (Wav2Vec2ForPreTraining, {"do_stable_layer_norm": True, "vocab_size": None}, -1, "mean"),
        (HubertModel, {}, None, "none"),
        (WavLMForXVector, SPEAKER, 2, "mean"),
    ],
)
def test_embed_gives_stocks_features(saved, run, data, tmp_path, model_class, overrides, layer, pool):
    stock, flags = saved(model_class, **overrides), [] if layer is None else [f"--layer={layer}"]
    run("embed", data, "--output", tmp_path / "out", "--batch_size", 4, "--pool", pool, *flags)
    arrays = arrays_in(tmp_path / "out")
    assert len(arrays) == 7
    for path, array in arrays.items():
        output = stock(path, lambda model: model.base_model, output_hidden_states=True)
        frames = (output.last_hidden_state if layer is None else output.hidden_states[layer])[0]
        assert_close(array, frames.mean(0) if pool == "mean" else frames)


def test_a_long_clips_frames_each_come_once(saved, run, data, tmp_path):
    stock, samples = saved(HubertModel), soundfile.read(data / "5.wav")[0]
    for pool in ("none", "mean"):
        run("embed", data / "5.wav", "--window_seconds", 1, "--pool", pool, "--output", tmp_path / pool)
    (frames,), (mean,) = (arrays_in(tmp_path / pool).values() for pool in ("none", "mean"))
    assert len(frames) == frames_in(len(samples))
    assert_close(frames[:35], stock(samples[:16_000]).last_hidden_state[0, :35])
    assert_close(frames[-30:], stock(samples[15_040:]).last_hidden_state[0, -30:])
    assert_close(mean, frames.mean(0))


def test_a_rerun_makes_only_what_is_missing(saved, run, data, tmp_path, caplog):
    saved(HubertModel)
    run(*(words := ["embed", data, "--output", out := tmp_path / "out"]))
    before, index = arrays_in(out), (out / "index.jsonl").read_text()
    (out / "3.npy").unlink()
    run(*words)
    assert "Skipping 6 of 7" in caplog.text and (out / "index.jsonl").read_text() == index
    (out / "index.jsonl").unlink()
    run(*words)
    assert_close(arrays_in(out), before)
    assert "another layer" in run(*words, "--layer", 1, status=2)


def test_mistakes(saved, run, data, tmp_path, capsys):
    saved(WavLMForXVector, **SPEAKER)
    embed = ["embed", data, "--output", tmp_path / "out"]
    assert "Use embed" in run("classify", data, status=2)
    assert "no frames to pool" in run(*embed, "--pool", "none", status=2)
    assert "from 0 to 2" in run(*embed, "--layer", 3, status=2)
    assert "Name a folder" in run("embed", data, "--output", tmp_path / "a.npy", status=2)
    assert main([*map(str, embed), f"--model={write_whisper(tmp_path / 'whisper')}"]) == 2
    assert "fixed windows" in capsys.readouterr().err
    saved(Wav2Vec2ForSequenceClassification)
    assert ".jsonl or .txt" in run("classify", data, "--output", tmp_path / "a.srt", status=2)
    assert "--beam_size does not apply" in run("evaluate", data, "--beam_size", 2, status=2)
    assert "one at a time" in run("evaluate", data, "--model", tmp_path / "whisper", status=2)
