"""An output knows what made it, has one writer, and keeps what people have corrected."""

import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import optimum_gaudi
from optimum_gaudi.cli import main
from optimum_gaudi.data.text.scoring import Score
from optimum_gaudi.inference.pipelines.base import Pipeline
from optimum_gaudi.inference.transcript import Transcript

from ..data.test_corpus import wav, write
from ..helpers import finetune_command, tones, write_checkpoint
from ..processes import Noted
from .test_batch_jobs import contents, decoded, run  # noqa: F401

# ruff: noqa: F811

TALK, OTHER = wav(tones("ab cd dab")), wav(tones("dc ba bad"))
OUTPUTS = pytest.mark.parametrize(
    ("output", "file"), [("out", "out/talk.txt"), ("a.txt", "a.txt"), ("a.jsonl", "a.jsonl")]
)


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project", {"audio/talk.wav": TALK, "audio/walk.wav": OTHER})


@pytest.fixture
def hashed(monkeypatch):
    from optimum_gaudi.jobs import sources

    paths, digest = Noted(), sources.file_digest
    monkeypatch.setattr(sources, "file_digest", lambda path: paths.append(os.path.basename(path)) or digest(path))
    return paths


@OUTPUTS
def test_other_weights_in_the_same_folder_are_another_model(run, project, capsys, decoded, output, file):
    model, command = (
        write_checkpoint(project / "model"),
        ["transcribe", project / "audio", "--output", project / output],
    )
    assert run(*command, model=model) == 0
    assert run(*command, model=write_checkpoint(model)) == 0 and len(decoded) == 2
    assert run(*command, model=write_checkpoint(model, initializer_range=0.3)) == 2
    assert "whose files have changed since" in capsys.readouterr().err


def test_a_file_is_hashed_only_when_its_path_size_or_time_differs(run, project, hashed):
    command = ["transcribe", project / "audio", "--output", project / "a.jsonl"]
    assert run(*command) == 0
    hashed.clear()
    os.utime(project / "audio/talk.wav", (1, 1))
    assert run(*command) == run(*command) == 0 and hashed == ["talk.wav"]


@OUTPUTS
@pytest.mark.parametrize("ending", [b"\n", b"", b"\r\n"])
def test_an_edited_output_is_never_overwritten_unasked(run, project, caplog, decoded, output, file, ending):
    (project / "audio/walk.wav").rename(project / "audio/balk.wav")
    command = ["transcribe", project / "audio", "--output", project / output]
    assert run(*command) == 0
    edited = (project / file).read_bytes().rstrip(b"}\n") + (b', "x": "caf\xe9"}' if "json" in file else b" caf\xe9")
    (project / file).write_bytes(edited + ending)
    os.utime(project / "audio/talk.wav", (1, 1))
    assert run(*command) == 0 and len(decoded) == 2
    write(project, {"audio/talk.wav": OTHER, "audio/new.wav": TALK})
    assert run(*command) == 1 and decoded[2:] == ["new"]
    assert edited.split(b"\n")[-1] in (project / file).read_bytes() and "may have been edited" in caplog.text
    assert run(*command, "--overwrite") == 0 and b"caf" not in (project / file).read_bytes()


def test_audio_that_is_replaced_within_a_second_is_noticed(run, project, decoded):
    command, talk = (
        ["transcribe", project / "audio/talk.wav", "--output", project / "talk.srt"],
        project / "audio/talk.wav",
    )
    os.utime(talk, (5.1, 5.1))
    assert run(*command) == 0
    talk.write_bytes(OTHER)
    os.utime(talk, (5.2, 5.2))
    assert run(*command) == 0 and len(decoded) == 2


@OUTPUTS
@pytest.mark.parametrize("what", ["the project", "a copy of it", "the audio"])
def test_what_has_moved_is_done_once(run, checkpoint, project, tmp_path, decoded, output, file, what):
    model = shutil.copytree(checkpoint, project / "model")
    assert run("transcribe", project / "audio", "--output", project / output, model=model) == 0
    before, new = contents(project / output), tmp_path / "new"
    audio = new if what == "the audio" else new / "audio"
    (shutil.copytree if what == "a copy of it" else shutil.move)(
        project / "audio" if what == "the audio" else project, new
    )
    home = project if what == "the audio" else new
    assert run("transcribe", audio, "--output", home / output, model=home / "model") == 0
    assert len(decoded) == 2 and contents(home / output) == before


@pytest.mark.parametrize("name", ["transcribe", "evaluate", "finetune"])
def test_a_second_writer_is_refused(checkpoint, corpus, tmp_path, monkeypatch, capsys, name):
    command = [name, str(corpus), f"--model={checkpoint}", f"--output={tmp_path / 'a.jsonl'}", "--overwrite"]
    if name == "finetune":
        command = finetune_command(checkpoint, corpus, tmp_path, overwrite_output_dir=True, max_steps=1)
    statuses, load = [], optimum_gaudi.checkpoints.Checkpoint.model

    def meanwhile(*args, **kwargs):
        monkeypatch.undo()
        statuses.append(main(command))
        return load(*args, **kwargs)

    monkeypatch.setattr(optimum_gaudi.checkpoints.Checkpoint, "model", meanwhile)
    assert (main(command), statuses) == (0, [2])
    assert "Another process is writing" in capsys.readouterr().err
    assert not list(tmp_path.glob(".*lock"))


def test_a_dead_process_leaves_no_lock(run, project):
    script = "import filelock, sys; (lock := filelock.FileLock(sys.argv[1])).acquire(); print(flush=True); input()"
    command = ["transcribe", project / "audio", "--output", project / "a.jsonl"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, project / ".a.jsonl.lock"], **pipes) as holder:
        holder.stdout.readline()
        assert run(*command) == 2
        holder.kill()
    assert run(*command) == 0


def test_a_journal_of_format_1_is_upgraded_and_its_outputs_may_be_edited(run, checkpoint, project, decoded):
    settings = dict.fromkeys(["channel", "window_seconds", "language", "task"])
    rows = [{"format": 1, "settings": {"model": str(checkpoint), "timestamps": False, **settings}}]
    for path in sorted(project.glob("audio/*")):
        version = [path.stat().st_size, int(path.stat().st_mtime)]
        rows.append({"source": json.dumps([str(path), None, None, False]), "version": version, "name": path.stem})
    journal = "".join(json.dumps(row) + "\n" for row in rows)
    write(project / "out", {".txt.journal": journal, "talk.txt": "mine\n", "walk.txt": "old\n"})
    command = ["transcribe", project / "audio", "--output", project / "out"]
    assert run(*command) == 0
    header = json.loads((project / "out/.txt.journal").read_text().splitlines()[0])
    assert (header["format"], header["settings"]["row_languages"]) == (3, False)
    os.utime(project / "audio/walk.wav", (1, 1))
    write(project, {"audio/talk.wav": OTHER})
    assert run(*command) == 1 and not decoded
    assert contents(project / "out") == {"talk.txt": "mine\n", "walk.txt": "old\n"}


@pytest.mark.parametrize("name", ["res.json", "res.CSV", "res.docx"])
def test_an_ending_of_another_format_is_no_folder(run, project, capsys, name):
    assert run("transcribe", project / "audio", "--output", project / name) == 2
    assert ".jsonl" in capsys.readouterr().err and not (project / name).exists()


@pytest.mark.parametrize("words", [["transcribe"], ["transcribe", "--format=jsonl"], ["evaluate"], ["check"]], ids=str)
def test_no_escape_code_reaches_the_terminal(checkpoint, project, capsys, caplog, words):
    code = "\x1b]0;x\x07\x9b2J\u202e"
    rows = [
        {"file_name": f"audio/{name}.wav", "id": code + name, "text": f"a{code}"} for name in ("talk", "talk", code)
    ]
    write(project, {"metadata.jsonl": "".join(json.dumps(row) + "\n" for row in rows)})
    assert main([*words, str(project), f"--model={checkpoint}"]) == 1
    assert main([*words, str(project / code / "a.wav"), f"--model={checkpoint}"]) == 2
    printed = "".join([*capsys.readouterr(), *caplog.messages])
    assert "\\u001b" in printed and set(printed).isdisjoint("\x1b\x07\x9b\u202e")


def test_evaluate_gives_segments_the_ids_that_transcribe_gives(run, project, capsys):
    rows = "".join(f"audio/talk.wav,{start},0.3,ab\n" for start in (0, 0.3, 0.6))
    write(project, {"metadata.csv": f"file_name,offset,duration,text\n{rows}"})
    assert run("transcribe", project) == 0
    streamed = [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()]
    assert run("transcribe", project, "--output", project / "a.jsonl") == 0
    assert run("evaluate", project, "--output", project / "b.jsonl") == 0
    for name in ("a.jsonl", "b.jsonl"):
        assert [json.loads(line)["id"] for line in (project / name).read_text().splitlines()] == streamed
    assert streamed == ["talk", "talk-2", "talk-3"]


def test_several_models_are_scored_side_by_side(run, checkpoint, corpus, tmp_path, capsys):
    models = [write_checkpoint(tmp_path / "other", initializer_range=0.02), checkpoint, checkpoint]
    alone = [
        optimum_gaudi.evaluate(optimum_gaudi.Transcriber.from_pretrained(m, dtype="float32"), corpus) for m in models
    ]
    command = ["evaluate", corpus, "--model", models[0], "--model", models[1]]
    assert run(*command, "--json", "--output", tmp_path / "a.csv") == 0
    result = json.loads(capsys.readouterr().out)
    assert [(each["model"], each["cer"]) for each in result["models"]] == [
        (str(model), each["cer"]) for model, each in zip(models, alone, strict=True)
    ]
    first, _, same = result["differences"]
    assert first["cer"] == pytest.approx(alone[1]["cer"] - alone[0]["cer"]) != 0
    assert first["cer_interval"][0] < first["cer"] < first["cer_interval"][1] and same["wer_interval"] == [0, 0]
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [row["model"] for row in rows] == list(map(str, models)) * 5
    assert run(*command) == 0
    assert f"{checkpoint} minus {models[0]}" in capsys.readouterr().out


def test_the_interval_is_that_of_paired_clips():
    """For clips of equal length, theory gives it from the spread of the differences."""
    from optimum_gaudi.jobs.comparison import difference

    random = np.random.default_rng(1)
    shared, extra = random.integers(0, 8, 400), random.integers(0, 2, 400)
    scores = [[Score("", "", int(n), 0, 0, 10, int(n), 50) for n in errors] for errors in (shared + extra, shared)]
    margin = 1.96 * extra.std() / 400**0.5 / 10
    expected = [extra.mean() / 10 - margin, extra.mean() / 10 + margin]
    assert difference(*scores)["wer_interval"] == pytest.approx(expected, abs=0.15 * margin)


def test_english_normalization_is_whispers(checkpoint, project, monkeypatch):
    model = write(shutil.copytree(checkpoint, project / "model"), {"normalizer.json": '{"colour": "color"}'})
    write(project, {"metadata.csv": "file_name,text\naudio/talk.wav,Mr. Smith won't pay $25 for colour [noise]\n"})
    heard = Transcript("MISTER SMITH WILL NOT PAY TWENTY FIVE DOLLARS FOR COLOR", 1.0)
    monkeypatch.setattr(Pipeline, "run", lambda _, clips, then: (then(clip, heard) for clip in clips))
    assert optimum_gaudi.evaluate(model, project)["wer"] > 0.5
    result = optimum_gaudi.evaluate(model, project, normalization="english")
    assert (result["wer"], result["words"]) == (0, 8)
