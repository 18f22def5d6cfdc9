"""Audio budgets, LoRA, the best checkpoint, and what a run reports."""

import json
import re
import sys

import peft
import pytest
import soundfile
import torch
from huggingface_hub import ModelCard
from matplotlib.image import imread
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import Wav2Vec2ForCTC

from optimum_gaudi.cli import main
from optimum_gaudi.recipes import recipe

from ..helpers import assert_close, finetune, finetune_command, history, tones, weights, write_checkpoint, write_corpus


def shapes_in(log, phase):
    return [(int(rows), float(s)) for rows, s in re.findall(r"(\d+) x ([\d.]+) s", re.search(f"{phase}: .*", log)[0])]


def test_batch_seconds_gives_short_clips_more_rows(checkpoint, corpus, tmp_path, caplog):
    finetune(checkpoint, corpus, tmp_path, batch_seconds=2.5, max_graphs=3)
    shapes = shapes_in(caplog.text, "Training")
    assert all(rows * seconds <= 2.5 for rows, seconds in shapes)
    assert len(shapes) == 3 and shapes[0][0] > shapes[-1][0]


def test_a_long_evaluation_clip_is_scored_in_a_batch_of_fewer_rows(checkpoint, tmp_path, caplog):
    corpus = write_corpus(tmp_path / "corpus")
    soundfile.write(corpus / "clip18.wav", tones("abcd" * 160), 16_000)
    assert finetune(checkpoint, corpus, tmp_path / "out", per_device_eval_batch_size=4)["eval_samples"] == 5
    assert [rows for rows, _ in shapes_in(caplog.text, "Evaluation")] == [4, 1]


@pytest.mark.parametrize("flags", [{"vocabulary": "build"}, {"gradient_checkpointing": True, "bf16": True}])
def test_lora_trains_its_matrices_and_the_head_and_saves_a_plain_model(checkpoint, corpus, tmp_path, flags):
    flags = flags | {"lora_rank": 2, "learning_rate": 1e-2, "max_steps": 5, "save_steps": 3}
    finetune(checkpoint, corpus, tmp_path, **flags)
    saved = {name: tensor.clone() for name, tensor in weights(tmp_path).items()}
    # As loaded: transformers 5.0 saves the weight norm under other names than it read.
    before, after = (Wav2Vec2ForCTC.from_pretrained(folder).state_dict() for folder in (checkpoint, tmp_path))
    moved = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"q_proj", "v_proj", "lm_head"}

    merged, audio = Wav2Vec2ForCTC.from_pretrained(tmp_path), torch.randn(1, 4000)
    base = Wav2Vec2ForCTC.from_pretrained(checkpoint, vocab_size=merged.config.vocab_size, ignore_mismatched_sizes=True)
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(audio).logits, merged(audio).logits)
    finetune(checkpoint, corpus, tmp_path, resume_from_checkpoint=tmp_path / "checkpoint-3", **flags)
    assert_close(weights(tmp_path), saved, 0)


def test_it_stops_early_and_keeps_the_lowest_wer_although_no_save_was_due(checkpoint, corpus, tmp_path, monkeypatch):
    scores = iter([0.9, 0.3, 0.5, 0.3, 0.0, 0.0])
    monkeypatch.setattr(recipe, "error_rates", lambda *_: {"wer": next(scores), "cer": 0.0})
    flags = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 8, "save_total_limit": 2, "max_steps": 30}
    flags |= {"early_stopping_patience": 2, "learning_rate": 1e-2, "eval_split_name": "test"}
    for _ in range(2):
        finetune(checkpoint, corpus, tmp_path, resume_from_checkpoint=True, **flags)
        assert history(tmp_path)[-1]["step"] == 8
        assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-8"]
        assert_close(weights(tmp_path), weights(tmp_path / "checkpoint-4"), 0)


def test_the_log_bar_tensorboard_and_model_card_report_the_run(checkpoint, corpus, tmp_path, capsys, caplog):
    flags = {"eval_strategy": "steps", "eval_steps": 2, "logging_steps": 1, "max_steps": 4, "disable_tqdm": False}
    results = finetune(checkpoint, corpus, tmp_path, report_to="tensorboard", **flags)
    bar = r"loss [\d.]+, [\d.e+]+ audio s/s, padding \d+%, 2 graphs, WER [\d.]+%, CER [\d.]+%, blanks \d+%"
    assert re.search(bar, capsys.readouterr().err)
    assert "Sample clip14: reference 'ab cab dab', hypothesis " in caplog.text
    assert results["train_audio_seconds_per_second"] > 0 < results["eval_audio_seconds_per_second"]

    events = EventAccumulator(str(min(tmp_path.rglob("events.*"), key=lambda path: path.stat().st_mtime))).Reload()
    assert {"train/loss", "train/audio_seconds_per_second", "eval/wer", "eval/blank_share"} <= set(
        events.Tags()["scalars"]
    )
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.pipeline_tag == "automatic-speech-recognition"
    assert f"| WER | {results['eval_wer']:.2%} |" in card.text and str(tmp_path.parent) not in card.content
    assert imread(tmp_path / re.search(r"\((.*\.png)\)", card.text)[1]).std() > 0


def test_a_readme_of_the_users_own_is_kept(checkpoint, corpus, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    finetune(checkpoint, corpus, tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.parametrize("bias", [0, 20])
def test_a_model_that_predicts_only_blanks_is_reported(corpus, tmp_path, caplog, bias):
    folder = write_checkpoint(tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in weights(folder).items()}
    tensors["lm_head.bias"][0] += bias
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    results = finetune(folder, corpus, tmp_path / "out", do_eval=True)
    assert (results["eval_blank_share"] == 1) == ("predicts the blank for 100.0%" in caplog.text) == bool(bias)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"early_stopping_patience": 2}, "--eval_strategy"),
        ({"batch_seconds": 0}, "positive number"),
        ({"lora_alpha": 4}, "Add --lora_rank"),
        ({"lora_rank": 2, "lora_target_modules": "query"}, "--lora_target_modules"),
        ({"metric_for_best_model": "bleu", "eval_strategy": "steps"}, "Choose wer"),
        ({"report_to": "wandb"}, "--report_to"),
    ],
)
def test_mistakes_give_one_line_before_any_step(checkpoint, corpus, tmp_path, capsys, flags, message):
    assert main(finetune_command(checkpoint, corpus, tmp_path, device="cpu", **flags)) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_without_matplotlib_the_run_finishes_and_names_the_extra(checkpoint, corpus, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    finetune(checkpoint, corpus, tmp_path)
    assert "[plot]" in caplog.text and ".png" not in (tmp_path / "README.md").read_text()
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["Wav2Vec2ForCTC"]
