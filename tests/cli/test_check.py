"""`check`, and the same faults in `finetune`."""

import json
import shutil

import datasets
import numpy as np
import pytest
import soundfile

import optimum_gaudi
from optimum_gaudi.cli import main
from optimum_gaudi.data import utterance

from ..helpers import finetune, finetune_command, tones, weights, write_corpus
from ..whisper import write_whisper


@pytest.fixture
def spoiled(tmp_path):
    texts = [f"{'abcd'[i % 4]}{'ab cd'[: i // 4]}b" for i in range(20)]
    data = write_corpus(tmp_path / "data", texts, test_clips=2)
    rows = [[f"clip{i:02}.wav", text, "train" if i < 18 else "test", len(text) / 10] for i, text in enumerate(texts)]
    (data / "clip00.wav").unlink()
    soundfile.write(data / "clip01.wav", [], 16_000)
    soundfile.write(data / "clip02.wav", np.full(3200, 0.1), 16_000)
    soundfile.write(data / "clip03.wav", np.full(3200, np.inf), 16_000, "FLOAT")
    rows[4][3], rows[5][1], rows[6][1] = 7.5, "a" * 8, rows[6][1] + "ж"
    shutil.copy(data / "clip07.wav", data / "clip08.wav")
    rows[8][3], rows[9] = rows[7][3], [*rows[19][:2], "train", rows[19][3]]
    soundfile.write(data / "clip10.wav", np.random.uniform(-1, 1, 48_000), 16_000, format="MP3")
    (data / "clip10.wav").write_bytes((data / "clip10.wav").read_bytes()[:5000])
    rows[10][3], rows[11][1] = 3, ""
    rows[12][1] *= 3
    soundfile.write(data / "clip12.wav", tones(rows[12][1]), 16_000)
    rows[12][3] *= 3
    (data / "metadata.csv").write_text(
        "file_name,text,split,duration\n" + "".join(f"{','.join(map(str, r))}\n" for r in rows)
    )
    return data


def test_check_finds_each_kind_of_fault(checkpoint, spoiled, capsys):
    assert main(["check", str(spoiled), "--model", str(checkpoint), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert sorted((row["id"], row["problem"]) for row in report["problems"]) == [
        ("clip00", "unreadable"),
        ("clip01", "empty"),
        ("clip02", "silent"),
        ("clip03", "not finite"),
        ("clip04", "not as long as the manifest says"),
        ("clip05", "too short for their transcript"),
        ("clip06", "with characters outside the vocabulary"),
        ("clip08", "duplicated"),
        ("clip10", "truncated"),
        ("clip11", "with an empty transcript"),
        ("clip19", "in two splits"),
    ]
    assert report["unknown_characters"] == {"Ж": 1}
    assert sum(each["clips"] for each in report["histogram"]) == 19


def test_check_gives_the_plan_that_finetune_makes(checkpoint, corpus, tmp_path, capsys):
    assert main(["check", str(corpus), "--per_device_train_batch_size=4", "--max_graphs=2"]) == 0
    printed = capsys.readouterr().out
    padding = finetune(checkpoint, corpus, tmp_path)["train_padding"]
    seconds = sum(soundfile.info(corpus / f"clip{index:02}.wav").duration for index in range(14))
    for line in (
        "No problems in 19 clips.",
        f"train: 14 clips, {seconds / 3600:.3f} hours",
        f"{padding:.1%} padding",
        "###",
    ):
        assert line in printed


@pytest.mark.parametrize("kind", ["ctc", "whisper"])
def test_check_leaves_out_and_plans_as_the_models_recipe_does(checkpoint, spoiled, tmp_path, capsys, kind):
    model = checkpoint if kind == "ctc" else write_whisper(tmp_path / "whisper")
    words = ["check", str(spoiled), f"--model={model}", "--per_device_train_batch_size=4", "--max_graphs=2", "--json"]
    assert main(words + ["--max_duration_in_seconds=1"] * (kind == "whisper"))
    report = json.loads(capsys.readouterr().out)
    flags = {"chars_to_ignore": "ж"} if kind == "ctc" else {"language": "en", "max_duration_in_seconds": 1}
    results = finetune(model, spoiled, tmp_path / "out", do_train=True, do_eval=True, **flags)
    assert (report["padding"], len(report["buckets"])) == (results["train_padding"], results["train_graphs"])
    assert sum(bucket["clips"] for bucket in report["buckets"]) == results["train_samples"]


def test_a_corpus_in_another_code_page_needs_only_the_flag(checkpoint, tmp_path, capsys):
    data, text = write_corpus(tmp_path / "data", ["ab cd"], 0), "žluť"
    (data / "metadata.csv").write_bytes(f"file_name,text\nclip00.wav,{text}\n".encode("cp1250"))
    assert main(["check", str(data), "--max_duration_in_seconds=0.1"]) == 2
    assert "--encoding" in capsys.readouterr().err
    assert main(["check", str(data), "--max_duration_in_seconds=0.1", "--encoding=cp1250"]) == 0
    assert optimum_gaudi.evaluate(checkpoint, data, encoding="cp1250")["worst"][0]["reference"] == text
    finetune(checkpoint, data, tmp_path / "out", encoding="cp1250", vocabulary="build")
    assert set(text) <= set(json.loads((tmp_path / "out/vocab.json").read_text(encoding="utf-8")))


def test_finetune_lists_what_it_left_out_and_survives_what_decoding_finds(checkpoint, spoiled, tmp_path):
    flags = {"max_steps": 8, "dataloader_num_workers": 1, "chars_to_ignore": "ж"}
    results = finetune(checkpoint, spoiled, tmp_path / "out", **flags)
    rows = map(json.loads, (tmp_path / "out/left_out.jsonl").read_text().splitlines())
    assert sorted((row["id"] or row["audio"][-10:], row["problem"]) for row in rows) == [
        ("clip00", "unreadable"),
        ("clip01", "empty"),
        ("clip03", "unreadable"),
        ("clip04", "not as long as the manifest says"),
        ("clip05", "too short for their transcript"),
        ("clip09.wav", "that no manifest lists"),
        ("clip10", "truncated"),
        ("clip19", "also in the evaluation split"),
    ]
    assert (results["train_samples"], results["eval_samples"], results["nonfinite_steps"]) == (12, 2, 0)


def test_trusted_durations_open_no_file_and_a_corpus_of_missing_files_still_stops(
    checkpoint, tmp_path, monkeypatch, capsys
):
    (tmp_path / "metadata.csv").write_text(
        "file_name,text,duration\n" + "".join(f"{i}.wav,ab,1.5\n" for i in range(20))
    )
    command = [*finetune_command(checkpoint, tmp_path, tmp_path / "out", max_steps=5), "--trust_manifest_durations"]
    with monkeypatch.context() as patch:
        patch.setattr(utterance, "open_audio", None)
        assert main([*command, "--preprocessing_only"]) == 0
    assert main(command) == 2
    assert "clips so far could not be read" in capsys.readouterr().err


def test_a_dataset_in_memory_trains_scores_and_transcribes_as_its_folder_does(checkpoint, corpus, tmp_path):
    rows = [line.split(",") for line in (corpus / "metadata.csv").read_text().splitlines()[1:]]
    examples = [
        {"audio": {"bytes": (corpus / name).read_bytes(), "path": name}, "text": text} for name, text, _ in rows
    ]
    data = datasets.DatasetDict(
        train=datasets.Dataset.from_list(examples[:14]), test=datasets.Dataset.from_list(examples[14:])
    )
    flags = {"max_steps": 2, "per_device_train_batch_size": 4, "max_graphs": 2, "bf16": False, "report_to": "none"}
    results = optimum_gaudi.finetune(checkpoint, data, tmp_path / "a", use_cpu=True, dataloader_num_workers=1, **flags)
    finetune(checkpoint, corpus, tmp_path / "b")
    assert all(tensor.equal(weights(tmp_path / "b")[name]) for name, tensor in weights(tmp_path / "a").items())
    transcriber = optimum_gaudi.Transcriber.from_pretrained(tmp_path / "a", device="cpu", dtype="float32")
    assert optimum_gaudi.evaluate(transcriber, data)["cer"] == results["eval_cer"]
    assert transcriber(data["test"]) == transcriber([corpus / name for name, _, _ in rows[14:]])
    with pytest.raises(ValueError, match="Unknown keyword 'steps'"):
        optimum_gaudi.finetune(checkpoint, data, tmp_path / "c", steps=3)
