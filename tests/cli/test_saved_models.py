"""Whatever a run saves, our commands load and stock runs; and a resumed run obeys its flags."""

import json
import os
import shutil

import pytest
import torch
from transformers import AutoFeatureExtractor, AutoModelForAudioClassification, AutoTokenizer, Wav2Vec2ForCTC

import optimum_gaudi
from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main
from optimum_gaudi.cli.parser import overridden

from ..data.test_corpus import wav, write
from ..family import BY_ID
from ..helpers import assert_close, finetune, finetune_command, history, tones, write_checkpoint, write_corpus
from ..whisper import write_whisper

AUDIO = tones("ab cd dab")


def heard(model, **options):
    return Transcriber.from_pretrained(model, dtype="float32", **options)(AUDIO)


@pytest.mark.parametrize("second_flags", [{}, {"pad_token": "<pad>", "unk_token": "<unk>"}])
def test_a_second_mms_language_keeps_the_first(corpus, tmp_path, second_flags):
    base, out = write_checkpoint(tmp_path / "base", **BY_ID["mms"].config), tmp_path / "out"
    finetune(base, corpus, out, target_language="tur", save_steps=2)
    first = heard(out, language="tur")
    assert heard(out / "checkpoint-2", language="tur") == first != ""
    other = write_corpus(tmp_path / "other", ["xy z", "zy x"] * 2, test_clips=0)
    finetune(out, other, out, target_language="deu", overwrite_output_dir=True, **second_flags)
    assert heard(out, language="tur") == first
    assert set(heard(out, language="deu").replace("[UNK]", "")) <= set("xyz ")
    stock = Wav2Vec2ForCTC.from_pretrained(out, target_lang="tur", ignore_mismatched_sizes=True).eval()
    inputs = AutoFeatureExtractor.from_pretrained(out)(AUDIO, sampling_rate=16_000, return_tensors="pt")
    assert AutoTokenizer.from_pretrained(out, target_lang="tur").decode(stock(**inputs).logits[0].argmax(-1)) == first


@pytest.mark.parametrize("kind", ["ctc", "a new vocabulary", "whisper"])
def test_a_lora_checkpoint_transcribes_and_evaluates(checkpoint, tmp_path, monkeypatch, kind):
    base = write_whisper(tmp_path / "base") if kind == "whisper" else shutil.copytree(checkpoint, tmp_path / "base")
    data, out = write_corpus(tmp_path / "data", ["a", "bb", "cd", "d a"] * 2, test_clips=2), tmp_path / "out"
    flags = {"ctc": {}, "a new vocabulary": {"vocabulary": "build"}, "whisper": {"language": "de"}}[kind]
    monkeypatch.chdir(tmp_path)
    results = finetune(base.name, data, out, lora_rank=2, save_steps=2, learning_rate=0.05, **flags)
    monkeypatch.chdir(data)
    merged = Transcriber.from_pretrained(out, dtype="float32")
    for folder in ("checkpoint-2", "adapter"):
        loaded = Transcriber.from_pretrained(out / folder, dtype="float32")
        weights = [
            {n: w for n, w in each.model.state_dict().items() if "masked_spec" not in n} for each in (loaded, merged)
        ]
        assert_close(*weights, 1e-6)
        assert loaded(AUDIO) == merged(AUDIO)
    assert optimum_gaudi.evaluate(loaded, data)["cer"] == results["eval_cer"]
    (out / "checkpoint-2/config.json").unlink()  # As the first release left it.
    assert heard(out / "checkpoint-2") == merged(AUDIO)
    (write_whisper if kind == "whisper" else write_checkpoint)(
        base, **{"init_std" if kind == "whisper" else "initializer_range": 0.3}
    )
    with pytest.raises(ValueError, match="trained on other weights"):
        heard(out / "checkpoint-2")


def test_a_saved_processor_asks_for_the_mask_that_training_used(tmp_path, corpus):
    base = write_checkpoint(tmp_path / "base", feat_extract_norm="layer")
    write(tmp_path / "data", {f"{name}/{name}{n}.wav": wav(tones(name * n)) for name in "ab" for n in (2, 5)})
    assert (
        main(["train-classifier", *finetune_command(base, tmp_path / "data", tmp_path / "out")[1:], "--bf16=False"])
        == 0
    )
    extractor = AutoFeatureExtractor.from_pretrained(tmp_path / "out")
    stock = AutoModelForAudioClassification.from_pretrained(tmp_path / "out")

    def logits(*clips):
        return stock(**extractor(list(clips), sampling_rate=16_000, padding=True, return_tensors="pt")).logits[0]

    assert_close(logits(tones("ab"), AUDIO), logits(tones("ab")))
    finetune(base, corpus, tmp_path / "ctc", save_steps=2)
    assert AutoFeatureExtractor.from_pretrained(tmp_path / "ctc/checkpoint-2").return_attention_mask


@pytest.fixture(scope="module")
def stopped(checkpoint, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    finetune(checkpoint, corpus, out, save_steps=2, learning_rate=1e-3, lr_scheduler_type="constant", do_train=True)
    return out


@pytest.mark.parametrize(
    "flag", ["model_name_or_path", "freeze_feature_encoder=False", "lora_rank=2", "optim=sgd", "add_adapter=True"]
)
def test_a_flag_that_contradicts_the_checkpoint_is_refused_by_name(stopped, checkpoint, corpus, tmp_path, capsys, flag):
    if "=" not in flag:
        flag += f"={write_checkpoint(tmp_path / 'other', initializer_range=0.3)}"
    command = finetune_command(checkpoint, corpus, tmp_path / "out", resume_from_checkpoint=stopped / "checkpoint-2")
    assert main(overridden(command, ["--max_steps=4", f"--{flag}"])) == 2
    assert f"checkpoint-2: --{flag.partition('=')[0]} " in capsys.readouterr().err


def test_other_flags_apply_to_a_resumed_run(stopped, checkpoint, corpus, tmp_path):
    moved, out = shutil.copytree(checkpoint, tmp_path / "moved"), shutil.copytree(stopped, tmp_path / "out")
    flags = {"learning_rate": 5e-5, "weight_decay": 0.25, "adam_beta2": 0.9, "logging_steps": 1, "save_steps": 3}
    finetune(moved, corpus, out, resume_from_checkpoint=True, max_steps=4, lr_scheduler_type="constant", **flags)
    assert [row["learning_rate"] for row in history(out) if "learning_rate" in row] == [5e-5] * 2
    group = torch.load(out / "checkpoint-3/optimizer.pt")["param_groups"][0]
    assert (group["lr"], group["weight_decay"], group["betas"][1]) == (5e-5, 0.25, 0.9)


def test_a_run_may_resume_with_its_own_checkpoint_as_the_model(stopped, corpus, tmp_path):
    out = shutil.copytree(stopped, tmp_path / "out")
    finetune(out / "checkpoint-2", corpus, out, resume_from_checkpoint=True, max_steps=3)
    assert json.loads((out / "trainer_state.json").read_text())["global_step"] == 3


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names")
def test_names_stay_text_in_the_model_card(checkpoint, corpus, tmp_path):
    name = 'a`b "c" <s>\n# d'
    finetune(shutil.copytree(checkpoint, tmp_path / f"m{name}"), corpus, tmp_path / name, max_steps=1)
    before, code, after = (tmp_path / name / "README.md").read_text().split("```")
    assert "<s>" not in before + after and "\n# d" not in before and before.count("`") % 2 == 0
    calls = []
    exec(code.splitlines()[-1], {"pipeline": lambda task, model: calls.append(model) or str})
    assert calls == [name]
