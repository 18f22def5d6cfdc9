"""Bad files, reruns and crashes in `transcribe` and `evaluate`."""

import csv
import json
import shutil

import numpy as np
import pytest
import soundfile

from optimum_gaudi.cli import main
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.jobs.writer import Writer

from ..helpers import write_checkpoint, write_corpus
from ..processes import Noted


@pytest.fixture
def data(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "data")


@pytest.fixture
def run(checkpoint):
    def run(*words, model=checkpoint):
        return main(
            [*map(str, words), "--model", str(model), "--device", "cpu", "--dtype", "float32", "--batch_size=1"]
        )

    return run


@pytest.fixture
def decoded(monkeypatch):
    ids, blocks = Noted(), Utterance.blocks
    monkeypatch.setattr(Utterance, "blocks", lambda clip, rate: ids.append(clip.id) or blocks(clip, rate))
    return ids


def contents(path):
    return {file.name: file.read_text() for file in path.glob("[!.]*")} if path.is_dir() else path.read_text()


@pytest.mark.parametrize(("output", "format"), [("a.jsonl", "jsonl"), ("a.txt", "txt"), ("a", "txt"), ("a", "srt")])
def test_bad_files_and_a_crash_are_made_good_by_a_rerun(
    run, corpus, data, tmp_path, decoded, monkeypatch, caplog, output, format
):
    whole, pieced = tmp_path / "whole" / output, tmp_path / "pieced" / output
    assert run("transcribe", data, "--format", format, "--output", whole) == 0
    (data / "clip01.wav").unlink()
    (data / "clip02.wav").write_text("not audio")
    soundfile.write(data / "clip03.wav", np.full(8000, np.nan), 16_000, "FLOAT")
    command, write = ["transcribe", data, "--format", format, "--output", pieced], Writer.put

    def interrupt(output, clip, result):
        if clip.id == "clip18":
            raise KeyboardInterrupt
        write(output, clip, result)

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "put", interrupt)
        assert run(*command) == 130
    if pieced.is_file():
        pieced.write_text(pieced.read_text() + '{"id": "clip18", "cut sh')
    decoded.clear()
    assert run(*command) == 1
    assert sorted(decoded) == ["clip03", "clip18"]
    assert all(text in caplog.text for text in ("clip01.wav does not exist", "Cannot decode", "holds NaN", "3 of 19"))

    for name in ("clip01.wav", "clip02.wav", "clip03.wav"):
        shutil.copy(corpus / name, data)
    decoded.clear()
    assert run(*command) == run(*command) == 0
    assert sorted(decoded) == ["clip01", "clip02", "clip03"]
    assert contents(pieced) == contents(whole)


@pytest.mark.parametrize("format", ["txt", "jsonl"])
def test_a_namesake_or_a_changed_file_is_not_taken_for_finished(run, data, tmp_path, decoded, format):
    out, paths = tmp_path / "out", [tmp_path / folder / "talk.wav" for folder in "ab"]
    for path, source in zip(paths, ("clip01.wav", "clip02.wav"), strict=True):
        path.parent.mkdir()
        assert run("transcribe", shutil.copy(data / source, path), "--format", format, "--output", out) == 0
    before = contents(out)
    assert len(set("".join(before.values()).splitlines())) == 2
    shutil.copy(data / "clip03.wav", paths[0])
    assert run("transcribe", *paths, "--format", format, "--output", out) == 0
    assert len(decoded) == 3 and contents(out) != before and "".join(contents(out).values()).count("\n") == 2


def test_another_models_transcripts_are_not_taken_for_finished(run, data, tmp_path, capsys, decoded):
    command, other = (
        ["transcribe", data / "clip01.wav", "--output", tmp_path / "a.vtt"],
        write_checkpoint(tmp_path / "b", initializer_range=0.3),
    )
    assert run(*command) == 0 and (tmp_path / "a.vtt").read_text().startswith("WEBVTT\n\n00:00:00.")
    assert run(*command, model=other) == 2
    assert "made with another model" in capsys.readouterr().err
    assert run(*command, "--overwrite", model=other) == 0 and len(decoded) == 2


def test_no_id_writes_outside_the_folder(run, data, tmp_path):
    ids = ["../up", f"{tmp_path}/root", "..", "C:\\x", "nul", ".txt.journal", "é" * 300, "a\nb"]
    rows = (json.dumps({"file_name": "clip00.wav", "id": id}) + "\n" for id in ids)
    (data / "ids.jsonl").write_text("".join(rows))
    before = set(tmp_path.rglob("*"))
    assert run("transcribe", data / "ids.jsonl", "--output", tmp_path / "deep/out") == 0
    assert {path.parent for path in set(tmp_path.rglob("*")) - before if path.is_file()} == {tmp_path / "deep/out"}
    assert len(contents(tmp_path / "deep/out")) == len(ids)


def test_several_clips_cannot_share_a_subtitle_file(run, data, capsys):
    assert run("transcribe", data, "--format", "srt") == 2
    assert "Give --output a folder" in capsys.readouterr().err


def test_evaluate_goes_past_a_bad_file_and_writes_each_clip(run, tmp_path, capsys):
    data = write_corpus(tmp_path / "data", ["=SUM(ab)", "cd", "ab, cd"], test_clips=3)
    (data / "clip01.wav").unlink()
    assert run("evaluate", data, "--json", "--output", tmp_path / "clips.csv") == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["clips"], [row["id"] for row in result["failed"]]) == (2, ["clip01"])
    rows = list(csv.DictReader((tmp_path / "clips.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [row["reference"] for row in rows] == ["'=SUM(ab)", "ab, cd"]
    assert sum(int(row["deletions"]) for row in rows) == result["deletions"]
    assert run("evaluate", data, "--output", tmp_path / "clips.csv") == 1
    (tmp_path / "clips.csv").write_text("edited")
    assert run("evaluate", data, "--output", tmp_path / "clips.csv") == 2
    assert run("evaluate", data) == 1
    assert "REF: " in capsys.readouterr().out
