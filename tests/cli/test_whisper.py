"""Whisper under the commands, the Transcriber and GaudiSeq2SeqTrainer."""

import json
import re
import runpy
import sys

import numpy as np
import pytest
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoProcessor, Seq2SeqTrainer, Seq2SeqTrainingArguments, WhisperForConditionalGeneration

from optimum_gaudi import GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments, Transcriber
from optimum_gaudi.cli import main
from optimum_gaudi.cli.finetune import parse
from optimum_gaudi.models.whisper.decoding.state import DecodingState

from ..helpers import ROOT, assert_close, finetune, finetune_command, read_all, tones, weights, write_corpus
from ..training.test_trainer import SGD
from ..whisper import script, whisper_batch, whisper_pair, write_whisper

UPSTREAM = """--dataset_name regisss/common_voice_11_0_hi --language hindi --task transcribe
--eval_split_name test --bf16
--generation_max_length 225 --preprocessing_num_workers 1 --max_duration_in_seconds 30 --text_column_name sentence
--freeze_feature_encoder False --sdp_on_bf16 --predict_with_generate --label_features_max_length 128 --do_train
--dataloader_num_workers 8 --train_split_name train+validation --per_device_eval_batch_size 2 --logging_steps 25
--learning_rate 1e-5 --throughput_warmup_steps 3 --model_name_or_path openai/whisper-small --max_steps 5000 --do_eval
--per_device_train_batch_size 48 --warmup_steps 500 --eval_strategy steps --eval_steps 1000 --save_strategy steps
--save_steps 1000 --gradient_checkpointing --output_dir x --overwrite_output_dir"""


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def short_corpus(tmp_path_factory):
    folder = write_corpus(tmp_path_factory.mktemp("short"), ["a", "bb", "ccc d", "d a"] * 3, test_clips=4)
    for index in range(12):
        soundfile.write(folder / f"clip{index:02}.wav", 0.999**index * tones(" bdx"[index % 4] * 9), 16_000)
    return folder


def stock_texts(folder, waveforms):
    model, processor = WhisperForConditionalGeneration.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    inputs = (
        processor(audio=waveform, sampling_rate=16_000, return_tensors="pt").input_features for waveform in waveforms
    )
    return [processor.decode(model.generate(features)[0], skip_special_tokens=True).strip() for features in inputs]


def test_transcripts_are_stocks(whisper, short_corpus, capsys):
    paths = sorted(short_corpus.glob("*.wav"))[:4]
    command = [
        "transcribe",
        *map(str, paths),
        "--model",
        str(whisper),
        "--dtype=float32",
        "--format=jsonl",
        "--device=cpu",
        "--temperature=0",
    ]
    assert main([*command, "--batch_size=3"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.split("\n")[:-1]]
    assert [row["text"] for row in rows] == stock_texts(whisper, read_all(paths))
    assert rows[0]["language"] in ("en", "zh", "de") and rows[0]["segments"][0]["end"] == 0.9
    assert main([*command, "--language", "klingon"]) == 2
    assert "does not know the language 'klingon'" in capsys.readouterr().err


def test_long_audio_goes_on_from_the_last_whole_segment(whisper, monkeypatch):
    transcriber = Transcriber.from_pretrained(whisper, device="cpu", dtype="float32", language="de", vad=False)
    a, b, c = (transcriber.tokenizer.encode(f" {letter}", add_special_tokens=False) for letter in "abc")
    replies = iter([[0.1, *a, 0.6, 0.7, *b], [0.1, *b, 0.5], [0.0, *c]])
    script(monkeypatch, lambda audio, request: next(replies))
    transcript = transcriber.transcribe(np.zeros(32_000))
    assert transcript.segments == (("a", 0.1, 0.6), ("b", 0.7, 1.1), ("c", 1.6, 2.0))
    assert (transcript.text, transcript.duration, transcript.language) == ("a b c", 2.0, "de")


def test_subtitles_of_long_audio_stay_inside_it(tmp_path, capsys):
    soundfile.write(tmp_path / "a.wav", tones("abcd dcba " * 4), 16_000)
    model = write_whisper(tmp_path / "model", untimed=False)
    assert main(["transcribe", str(tmp_path / "a.wav"), "--model", str(model), "--format", "srt", "--device=cpu"]) == 0
    times = [
        int(seconds) + int(rest) / 1000 for seconds, rest in re.findall(r"00:00:(\d\d),(\d+)", capsys.readouterr().out)
    ]
    assert times == sorted(times) and 3 < times[-1] <= 4


def test_finetune_selects_the_recipe_learns_and_stock_agrees(short_corpus, tmp_path, caplog):
    model, flags = (
        write_whisper(tmp_path / "model", init_std=0.1, d_model=32),
        {"max_steps": 200, "learning_rate": 3e-3},
    )
    results = finetune(model, short_corpus, tmp_path / "out", language="german", **flags)
    said = [line.split(",")[1] for line in (short_corpus / "metadata.csv").read_text().splitlines()[-4:]]
    assert stock_texts(tmp_path / "out", read_all(sorted(short_corpus.glob("*.wav"))[-4:])) == said
    assert results["eval_wer"] == 0 and "4 x 1.0 s with 6, 10 tokens" in caplog.text
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["language"] == "german"


def test_clips_beyond_the_window_or_the_decoder_are_named_before_step_1(whisper, tmp_path, caplog, capsys):
    corpus = write_corpus(tmp_path / "data", ["abcd abcd abcd", "a", "b", "c"], test_clips=1)
    (corpus / "metadata.csv").write_text((corpus / "metadata.csv").read_text().replace("wav,a,", f"wav,{'x' * 37},"))
    assert main(finetune_command(whisper, corpus, tmp_path / "out")) == 2
    assert "1.4 s of the 1.6 s of training audio would be left out" in capsys.readouterr().err
    assert finetune(whisper, corpus, tmp_path / "out", max_duration_in_seconds=1)["train_samples"] == 1
    assert "1 clips longer than Whisper's 1 s (clip00)" in caplog.text and "sounds like" in caplog.text
    assert "1 clips with more than Whisper's 40 tokens (clip01), 0.1 s in all. It has 41." in caplog.text
    assert main(["check", str(corpus), "--model", str(whisper)]) == 1


@pytest.mark.parametrize(
    "flags", [{"lora_rank": 2, "gradient_checkpointing": True}, {"freeze_encoder": True, "generation_num_beams": 2}]
)
def test_parts_of_the_model_train_alone(whisper, short_corpus, tmp_path, flags):
    finetune(whisper, short_corpus, tmp_path, language="en", apply_spec_augment=True, bf16=True, **flags)
    moved = [name for name, tensor in weights(whisper).items() if not torch.equal(tensor, weights(tmp_path)[name])]
    assert moved and all(re.search("[qv]_proj.weight" if "lora_rank" in flags else "decoder", name) for name in moved)


def test_the_example_takes_upstreams_flags(whisper, short_corpus, tmp_path, monkeypatch):
    assert parse([*UPSTREAM.split(), "--use_cpu"], command="finetune-seq2seq")[2].generation_max_length == 225
    monkeypatch.setattr(sys, "argv", finetune_command(whisper, short_corpus, tmp_path, device="cpu", language="en"))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples/speech-recognition/run_speech_recognition_seq2seq.py"), run_name="__main__")
    assert {"train_loss", "eval_wer"} <= set(json.loads((tmp_path / "all_results.json").read_text()))


def seq2seq_examples(lengths):
    batch = whisper_batch(lengths)
    return [
        {"input_features": audio, "labels": labels[labels >= 0]} for audio, labels in zip(*batch.values(), strict=True)
    ]


def collate(rows):
    labels = pad_sequence([row["labels"] for row in rows], batch_first=True, padding_value=-100)
    return {"input_features": torch.stack([row["input_features"] for row in rows]), "labels": labels}


def test_accumulating_unequal_batches_gives_stocks_update_on_one_batch_and_its_predictions(tmp_path, monkeypatch):
    step, steps = DecodingState.step, []
    monkeypatch.setattr(DecodingState, "step", lambda state: steps.append(1) or step(state))
    dataset, (stock, ours), results = seq2seq_examples([9, 2, 5, 30, 1]), whisper_pair(), []
    options = SGD | {"max_steps": 1, "predict_with_generate": True, "generation_max_length": 12}
    parts = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    for kind, model, args in (
        (Seq2SeqTrainer, stock, Seq2SeqTrainingArguments(str(tmp_path), **options)),
        (GaudiSeq2SeqTrainer, ours, GaudiSeq2SeqTrainingArguments(str(tmp_path), **options | parts)),
    ):
        trainer = kind(model=model, args=args, data_collator=collate, train_dataset=dataset)
        results.append((trainer.train().training_loss, model.state_dict(), trainer.predict(dataset).predictions))
    assert_close(*results)
    assert steps
