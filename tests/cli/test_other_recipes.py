"""Classification, pretraining, MMS adapters, and the other models under the commands."""

import json
import runpy
import shutil
import sys

import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForAudioClassification, AutoTokenizer, Wav2Vec2ForCTC, Wav2Vec2ForPreTraining

from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main
from optimum_gaudi.cli.finetune import parse
from optimum_gaudi.models.frontend import normalize

from ..family import BY_ID
from ..helpers import (
    ROOT,
    assert_close,
    finetune,
    finetune_command,
    history,
    read_all,
    tones,
    weights,
    write_checkpoint,
)

UPSTREAM = """--model_name_or_path facebook/wav2vec2-base --remove_unused_columns False --attention_mask False --bf16
--throughput_warmup_steps 3
--dataset_name regisss/common_language --audio_column_name audio --label_column_name language
--do_train --do_eval --learning_rate 3e-4 --max_length_seconds 8 --warmup_ratio 0.1 --num_train_epochs 5 --seed 0
--per_device_train_batch_size 16 --per_device_eval_batch_size 32 --sdp_on_bf16 --trust_remote_code True --output_dir x
--attn_implementation gaudi_fused_sdpa
--overwrite_output_dir --dataset_config_name default --dataloader_num_workers 4"""


def run(name, checkpoint, corpus, output, **flags):
    words = finetune_command(checkpoint, corpus, output, **{"device": "cpu", "bf16": False} | flags)
    assert main([name, *words[1:]]) == 0
    return json.loads((output / "all_results.json").read_text())


def classify(checkpoint, corpus, output, **flags):
    return run("train-classifier", checkpoint, corpus, output, **{"label_column_name": "text"} | flags)


def pretrain(checkpoint, corpus, output, **flags):
    return run("pretrain", checkpoint, corpus, output, **{"mask_time_length": 2, "min_duration_in_seconds": 0} | flags)


@pytest.fixture
def folders(tmp_path):
    for split, sizes in (("train", (2, 3, 5, 9)), ("validation", (4, 12))):
        for pitch, size in ((pitch, size) for pitch in "abc" for size in sizes):
            (tmp_path / "data" / split / pitch).mkdir(parents=True, exist_ok=True)
            soundfile.write(tmp_path / "data" / split / pitch / f"{size}.wav", tones(pitch * size), 16_000)
    return tmp_path / "data"


@pytest.mark.parametrize("flags", [{"use_weighted_layer_sum": True}, {"lora_rank": 2}])
def test_a_classifier_learns_folder_names_and_stock_agrees(checkpoint, folders, tmp_path, flags, caplog):
    flags = flags | {"label_column_name": None, "max_steps": 40, "learning_rate": 1e-2, "max_length_seconds": 0.6}
    assert classify(checkpoint, folders, tmp_path / "out", **flags)["eval_accuracy"] == 1
    assert "x 0.6 s;" in caplog.text
    model = AutoModelForAudioClassification.from_pretrained(tmp_path / "out")
    for path in folders.glob("validation/*/4.wav"):
        logits = model(torch.tensor(normalize(read_all([path])[0]))[None]).logits
        assert model.config.id2label[int(logits.argmax())] == path.parent.name
    again = classify(tmp_path / "out", folders, tmp_path / "again", label_column_name=None, do_eval=True)
    assert again["eval_accuracy"] == 1 and "the head is the checkpoint's" in caplog.text


def test_the_example_takes_upstreams_flags_and_manifest_files(checkpoint, corpus, tmp_path, monkeypatch):
    assert parse([*UPSTREAM.split(), "--use_cpu"], command="train-classifier")[1].max_length_seconds == 8
    files = [f"--{phase}_file={corpus / 'metadata.csv'}" for phase in ("train", "eval")]
    flags = [
        f"--model_name_or_path={checkpoint}",
        f"--output_dir={tmp_path}",
        "--label_column_name=split",
        "--max_steps=1",
    ]
    monkeypatch.setattr(sys, "argv", ["", *files, *flags, "--use_cpu"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples/audio-classification/run_audio_classification.py"), run_name="__main__")
    assert json.loads((tmp_path / "config.json").read_text())["id2label"] == {"0": "test", "1": "train"}


@pytest.fixture
def pretrained(tmp_path):
    BY_ID["Wav2Vec2ForPreTraining"].pair(num_codevectors_per_group=16)[0].save_pretrained(
        write_checkpoint(tmp_path / "model")
    )
    return tmp_path / "model"


def test_pretraining_anneals_logs_and_resumes_exactly(pretrained, corpus, tmp_path):
    flags = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    flags |= {"gumbel_temperature_decay": 0.5, "max_duration_in_seconds": 0.7}
    results = pretrain(pretrained, corpus, tmp_path / "out", **flags)
    rows = [row for row in history(tmp_path / "out") if "loss" in row]
    assert [row["temperature"] for row in rows] == [2, 1, 0.5, 0.5, 0.5, 0.5]
    assert all(0 <= row["accuracy"] <= 1 < row["perplexity"] <= 32 for row in rows)
    assert results["train_samples"] > 14 and results["eval_accuracy"] == history(tmp_path / "out")[-2]["eval_accuracy"]
    unbroken = Wav2Vec2ForPreTraining.from_pretrained(shutil.copytree(tmp_path / "out", tmp_path / "copy")).state_dict()
    pretrain(pretrained, corpus, tmp_path / "out", resume_from_checkpoint=tmp_path / "out/checkpoint-3", **flags)
    assert_close(Wav2Vec2ForPreTraining.from_pretrained(tmp_path / "out").state_dict(), unbroken, 0)


@pytest.mark.parametrize("bias", [0, 100])
def test_a_collapsed_codebook_is_reported(pretrained, corpus, tmp_path, caplog, bias):
    tensors = {name: tensor.clone() for name, tensor in weights(pretrained).items()}
    tensors["quantizer.weight_proj.bias"][::16] += bias
    save_file(tensors, pretrained / "model.safetensors", {"format": "pt"})
    results = pretrain(pretrained, corpus, tmp_path / "out", logging_steps=1)
    assert ("codebook has collapsed in training" in caplog.text) == bool(bias)
    assert ((results["eval_accuracy"], results["eval_perplexity"]) == (0, 2)) == bool(bias)


def test_the_pretraining_example_starts_from_scratch_on_bare_audio_and_finetune_takes_it_on(
    corpus, tmp_path, monkeypatch
):
    shutil.copytree(corpus, tmp_path / "audio", ignore=shutil.ignore_patterns("*.csv"))
    example = ROOT / "examples/speech-pretraining"
    flags = [f"--config_name={example / 'small.json'}", f"--dataset_name={tmp_path / 'audio'}", "--max_steps=1"]
    monkeypatch.setattr(
        sys, "argv", ["", *flags, f"--output_dir={tmp_path / 'out'}", "--use_cpu", "--min_duration_in_seconds=0"]
    )
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(example / "run_wav2vec2_pretraining.py"), run_name="__main__")
    assert json.loads((tmp_path / "out/all_results.json").read_text())["eval_samples"] == 1
    assert finetune(tmp_path / "out", corpus, tmp_path / "ctc")["train_loss"] > 0


def test_mms_adapters_train_alone_and_stock_loads_them(corpus, tmp_path, caplog):
    base = write_checkpoint(tmp_path / "base", mask_time_prob=0.05, **BY_ID["mms"].config)
    flags = {"target_language": "tur", "learning_rate": 1e-4, "max_steps": 3}
    finetune(base, corpus, tmp_path / "out", **flags)
    before, after = (Wav2Vec2ForCTC.from_pretrained(folder).state_dict() for folder in (base, tmp_path / "out"))
    adapter = load_file(tmp_path / "out/adapter.tur.safetensors")
    assert {name for name in before if not torch.equal(before[name], after[name])} == set(adapter)
    assert all("adapter_layer" in name or "lm_head" in name for name in adapter)

    # The base model with a second language beside its own, as MMS is published.
    shutil.copy(tmp_path / "out/adapter.tur.safetensors", base)
    vocabularies = {"eng": json.loads((base / "vocab.json").read_text())} | json.loads(
        (tmp_path / "out/vocab.json").read_text()
    )
    vocabularies["tur"] = {
        {"[PAD]": "<pad>", "[UNK]": "<unk>"}.get(token, token): id for token, id in vocabularies["tur"].items()
    }
    (base / "vocab.json").write_text(json.dumps(vocabularies))
    (base / "tokenizer_config.json").write_text('{"target_lang": "eng", "bos_token": null, "eos_token": null}')
    stock, tokenizer = Wav2Vec2ForCTC.from_pretrained(base), AutoTokenizer.from_pretrained(base, target_lang="tur")
    stock.load_adapter("tur")
    audio = torch.randn(8000)
    expected = tokenizer.decode(stock(torch.tensor(normalize(audio.numpy()))[None]).logits[0].argmax(-1))
    assert Transcriber.from_pretrained(base, device="cpu", dtype="float32", language="tur")(audio) == expected != ""
    with pytest.raises(ValueError, match="Choose among eng, tur"):
        Transcriber.from_pretrained(base, language="deu")
    finetune(base, corpus, tmp_path / "more", **flags | {"learning_rate": 0})
    assert_close(load_file(tmp_path / "more/adapter.tur.safetensors"), adapter, 0)


@pytest.mark.parametrize("prefix", ["Hubert", "Data2VecAudio", "UniSpeech", "UniSpeechSat", "WavLM"])
def test_the_commands_take_every_model(corpus, tmp_path, prefix, capsys):
    BY_ID[f"{prefix}ForCTC"].pair()[0].save_pretrained(write_checkpoint(tmp_path / "model"))
    results = finetune(tmp_path / "model", corpus, tmp_path / "out", gradient_checkpointing=True)
    capsys.readouterr()
    assert main(["evaluate", str(corpus), "--model", str(tmp_path / "out"), "--json", "--dtype", "float32"]) == 0
    assert json.loads(capsys.readouterr().out)["cer"] == results["eval_cer"]
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == [f"{prefix}ForCTC"]
