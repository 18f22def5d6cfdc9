import json
import runpy
import sys

import jiwer
import pytest
import soundfile
import torch
from transformers import AutoProcessor, Wav2Vec2ForCTC, Wav2Vec2Model

from optimum_gaudi.cli import main
from optimum_gaudi.cli.finetune import parse

from ..helpers import (
    RANDOMNESS,
    ROOT,
    TOKENS,
    assert_close,
    finetune,
    finetune_command,
    read_all,
    stock_model,
    stock_transcripts,
    weights,
    write_checkpoint,
    write_corpus,
)


def held_out(corpus):
    rows = [line.split(",") for line in (corpus / "metadata.csv").read_text().splitlines() if line.endswith("test")]
    return read_all(corpus / row[0] for row in rows), [row[1] for row in rows]


@pytest.mark.parametrize("vocabulary", ["auto", "build"])
def test_it_learns_and_stock_transformers_agrees_on_the_score(checkpoint, corpus, tmp_path, caplog, vocabulary):
    flags = {"max_steps": 150, "learning_rate": 1e-2, "mask_time_prob": 0, "freeze_feature_encoder": False}
    results = finetune(checkpoint, corpus, tmp_path, vocabulary=vocabulary, per_device_eval_batch_size=3, **flags)
    audio, said = held_out(corpus)
    heard = [text.lower() for text in stock_transcripts(tmp_path, audio)]
    assert results["eval_cer"] == jiwer.cer(said, heard) < 0.2
    assert results["eval_wer"] == jiwer.wer(said, heard)
    assert ("Vocabulary: kept the 32" if vocabulary == "auto" else "Vocabulary: built 7 tokens") in caplog.text


def test_the_evaluation_loss_is_the_mean_over_clips_whatever_the_filler(checkpoint, corpus, tmp_path):
    results = finetune(checkpoint, corpus, tmp_path, do_eval=True, per_device_eval_batch_size=4)
    model, processor = (
        Wav2Vec2ForCTC.from_pretrained(checkpoint, ctc_loss_reduction="mean"),
        AutoProcessor.from_pretrained(checkpoint),
    )
    losses = [
        model(**processor(audio=clip, text=text.upper(), sampling_rate=16_000, return_tensors="pt")).loss.item()
        for clip, text in zip(*held_out(corpus), strict=True)
    ]
    assert results["eval_loss"] == pytest.approx(sum(losses) / 5, rel=1e-4)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_checkpoint_without_a_head_gets_a_built_vocabulary(corpus, tmp_path, caplog):
    stock_model(Wav2Vec2Model).save_pretrained(write_checkpoint(tmp_path / "pretrained"))
    finetune(tmp_path / "pretrained", corpus, tmp_path / "out")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config["vocab_size"], config["pad_token_id"]) == (7, 0)
    assert "as the checkpoint has none" in caplog.text
    assert weights(tmp_path / "out")["wav2vec2.masked_spec_embed"].abs().max() < 1.01


def test_a_built_vocabulary_of_the_same_size_still_gets_a_new_head(corpus, tmp_path):
    old = write_checkpoint(tmp_path / "old", TOKENS[:7])
    finetune(old, corpus, tmp_path / "out", vocabulary="build", learning_rate=0)
    assert not torch.allclose(weights(old)["lm_head.weight"], weights(tmp_path / "out")["lm_head.weight"], atol=0.01)


@pytest.mark.parametrize("frozen", [True, False])
def test_the_feature_encoder_is_frozen_or_trained(checkpoint, corpus, tmp_path, frozen):
    finetune(checkpoint, corpus, tmp_path, freeze_feature_encoder=frozen, gradient_checkpointing=True, bf16=True)
    name = "wav2vec2.feature_extractor.conv_layers.0.conv.weight"
    assert torch.equal(weights(checkpoint)[name], weights(tmp_path)[name]) == frozen


def test_clips_that_cannot_be_trained_on_are_named_and_left_out(checkpoint, tmp_path, caplog):
    corpus = write_corpus(tmp_path / "corpus", ["aaa", "abcd abcd abcd", "ab", "cd", "ab cd ab cd ab"], test_clips=1)
    soundfile.write(corpus / "clip00.wav", [0.1] * 1040, 16_000)
    results = finetune(checkpoint, corpus, tmp_path / "out", max_duration_in_seconds=1)
    assert (results["train_samples"], results["eval_samples"]) == (2, 1)
    assert "1 clips too short for their transcript (clip00)" in caplog.text
    assert "1 clips longer than --max_duration_in_seconds 1 (clip01)" in caplog.text


def test_a_resumed_run_ends_where_an_unbroken_one_does(checkpoint, corpus, tmp_path):
    flags = RANDOMNESS | {"max_steps": 10, "save_steps": 6, "learning_rate": 1e-2}
    finetune(checkpoint, corpus, tmp_path, **flags)
    unbroken = {name: tensor.clone() for name, tensor in weights(tmp_path).items()}
    finetune(checkpoint, corpus, tmp_path, resume_from_checkpoint=tmp_path / "checkpoint-6", **flags)
    assert_close(weights(tmp_path), unbroken, 0)


def test_overwriting_removes_the_old_runs_checkpoints_and_nothing_else(checkpoint, corpus, tmp_path):
    finetune(checkpoint, corpus, tmp_path, max_steps=3)
    (tmp_path / "notes.txt").write_text("mine")
    results = finetune(checkpoint, corpus, tmp_path, max_steps=1, overwrite_output_dir=True, do_train=True)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert "eval_wer" not in results


def test_flags_take_hyphens_or_come_from_json_and_only_results_go_to_stdout(checkpoint, corpus, tmp_path, capsys):
    flags = {"model-name-or-path": str(checkpoint), "dataset_name": str(corpus), "output_dir": str(tmp_path / "out")}
    flags |= {"max-steps": 1, "chars_to_ignore": ["d"], "use_cpu": True, "dataloader_num_workers": 1}
    (tmp_path / "flags.json").write_text(json.dumps(flags))
    assert main(["finetune", str(tmp_path / "flags.json")]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads((tmp_path / "out" / "all_results.json").read_text())


def test_switches_work_bare_or_with_a_value(checkpoint, corpus, tmp_path):
    command = [*finetune_command(checkpoint, corpus, tmp_path)[1:], "--use_cpu"]
    for flags, expected in ((["--bf16", "--add_adapter"], (True, True)), (["--bf16", "False"], (False, None))):
        model_args, _, args = parse(command + flags)
        assert (args.bf16, model_args.add_adapter) == expected


def test_the_example_script_is_the_command(checkpoint, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", finetune_command(checkpoint, corpus, tmp_path, device="cpu"))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples/speech-recognition/run_speech_recognition_ctc.py"), run_name="__main__")
    assert {"train_loss", "eval_wer"} <= set(json.loads((tmp_path / "all_results.json").read_text()))


def test_the_python_api_example_trains_and_transcribes(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["python_api.py", str(checkpoint), str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/python_api.py"))
    assert not torch.equal(weights(tmp_path)["lm_head.bias"], weights(checkpoint)["lm_head.bias"])
    assert capsys.readouterr().out.splitlines()[-1].count(", ") == 2
