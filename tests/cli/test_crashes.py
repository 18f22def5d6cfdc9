"""Every job is killed at each step of its writing, and must end as an unbroken run does."""

import json
import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import Wav2Vec2ForSequenceClassification

from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main
from optimum_gaudi.inference.options import DecodingOptions
from optimum_gaudi.jobs import writer

from ..data.test_corpus import wav, write
from ..helpers import accept_any_alignment, files_in, stock_model, tones, write_checkpoint, write_corpus
from ..processes import run_processes
from .test_batch_jobs import decoded, run  # noqa: F401

# ruff: noqa: F811

JOBS = {
    "lines": ["transcribe", "--output=out/a.jsonl"],
    "files": ["transcribe", "--output=out", "--format=srt"],
    "evaluate": ["evaluate", "--output=out/a.csv"],
    "align": ["align", "--output=out/times", "--format=ctm", "--cut=out/corpus"],
    "classify": ["classify", "--output=out/a.txt"],
    "embed": ["embed", "--output=out"],
}


@pytest.fixture(autouse=True)
def random_models_align(monkeypatch):
    accept_any_alignment(monkeypatch)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data"), ["ab", "cd da", "dab"], test_clips=3)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    stock_model(Wav2Vec2ForSequenceClassification).save_pretrained(
        folder := write_checkpoint(tmp_path_factory.mktemp("m"))
    )
    return folder


def killed_in_turn(words, folder, stride):
    """Forks a run that dies at its first write, one that dies at a later one, and so on. Each has a folder."""
    accept_any_alignment(pytest.MonkeyPatch())
    for point in range(1, 1000, stride):
        (home := folder / f"killed at {point}").mkdir()
        if not (child := os.fork()):
            os.chdir(home)
            steps = iter(range(point - 1))
            for name in ("fsync", "replace", "unlink"):

                def dying(*args, step=getattr(os, name), steps=steps, **kwargs):  # noqa: B008
                    if next(steps, None) is None:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return step(*args, **kwargs)

                setattr(os, name, dying)
            os._exit(main(words))
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(status)


@pytest.mark.parametrize(
    ("job", "stride"),
    [pytest.param(job, 5, marks=pytest.mark.slow) for job in JOBS]
    + [pytest.param(job, 1, marks=pytest.mark.long) for job in JOBS],
)
def test_a_killed_job_ends_as_an_unbroken_one(
    job, stride, data, checkpoint, classifier, tmp_path, monkeypatch, decoded
):
    words = [*JOBS[job], str(data), f"--model={classifier if job == 'classify' else checkpoint}", "--batch_size=1"]
    assert run_processes(killed_in_turn, words, tmp_path, stride, timeout=600) == [0]
    *killed, whole = sorted(tmp_path.iterdir(), key=lambda folder: int(folder.name.split()[-1]))
    redone = set()
    for folder in killed:
        monkeypatch.chdir(folder)
        decoded.clear()
        assert main(words) == 0 and files_in(folder) == files_in(whole), folder.name
        redone.add(len(set(decoded)))
    assert len(killed) >= 3 and files_in(whole) and 3 in redone and min(redone) < 3


@pytest.mark.parametrize("output", ["a.jsonl", "a"])
@pytest.mark.parametrize("zeros", [True, False])
def test_what_a_power_cut_took_is_made_again(run, data, tmp_path, decoded, output, zeros):
    assert run("transcribe", data, "--output", tmp_path / output) == 0
    expected, (journal,) = files_in(tmp_path), tmp_path.rglob("*.journal")
    journal.write_bytes(journal.read_bytes().rpartition(b'{"ending"')[0] + bytes(20))
    *earlier, last = (file := max(tmp_path.rglob("[!.]*.*"))).read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(earlier) + bytes(len(last) * zeros))
    decoded.clear()
    assert run("transcribe", data, "--output", tmp_path / output) == 0
    assert files_in(tmp_path) == expected and decoded == ["clip02"]


def test_an_entry_is_on_the_disk_before_its_result_and_a_file_before_its_name(run, data, tmp_path, monkeypatch):
    synced = []

    def note(number):
        path = Path(os.readlink(f"/proc/self/fd/{number}"))
        synced.append(path.read_text().count('"name"') if path.suffix == ".journal" else path.suffix)

    monkeypatch.setattr(os, "fsync", note)
    assert run("transcribe", data, "--output", tmp_path) == 0
    assert synced.pop(0) == ".draft" and synced.count(".draft") == synced[-1] == 3  # The first is the journal's own.
    for count, place in enumerate((place for place, each in enumerate(synced) if each == ".draft"), 1):
        assert max(each for each in [0, *synced[:place]] if each != ".draft") >= count


@pytest.mark.parametrize("output", ["a.jsonl", "a.txt"])
def test_any_line_of_those_that_were_written_together_may_be_cut_short(run, corpus, tmp_path, monkeypatch, output):
    monkeypatch.setattr(writer, "_PAUSE_SECONDS", 60)
    file = tmp_path / output
    assert run("transcribe", corpus, "--output", file) == 0
    expected, (journal,) = file.read_bytes(), tmp_path.glob(".*.journal")
    journal.write_bytes(journal.read_bytes().rpartition(b'{"ending"')[0])
    file.write_bytes(b"".join(expected.splitlines(keepends=True)[:-3])[:-2])
    assert run("transcribe", corpus, "--output", file) == 0 and file.read_bytes() == expected


def test_a_transcript_that_someone_emptied_stays_empty(run, data, tmp_path):
    assert run("transcribe", data, "--output", tmp_path) == 0
    (tmp_path / "clip01.txt").write_text("")
    assert run("transcribe", data, "--output", tmp_path) == 0 and not (tmp_path / "clip01.txt").read_text()


def test_a_job_keeps_the_default_that_it_began_with(run, corpus, tmp_path, monkeypatch, caplog, capsys):
    for name in "ab":
        write(tmp_path, {f"audio/{name}.wav": wav(tones("ab cd dab " * 3))})
    command = ["transcribe", "--hotwords=the", "--output", out := tmp_path / "out.jsonl"]
    assert run(*command, tmp_path / "audio/a.wav") == 0
    header = json.loads((tmp_path / ".out.jsonl.journal").read_text().splitlines()[0])
    assert (header["settings"]["beam_size"], header["settings"]["window_seconds"]) == (32, 8) and header["version"]
    assert run(*command, "--beam_size=32", tmp_path / "audio/a.wav") == 0
    assert run(*command, "--beam_size=31", tmp_path / "audio") == 2 and "beam_size (32)" in capsys.readouterr().err

    resolved = DecodingOptions.resolved

    def of_a_later_release(options, *args):
        return resolved(
            replace(options, whole_seconds=options.whole_seconds or 1, window_seconds=options.window_seconds or 1),
            *args,
        )

    monkeypatch.setattr(DecodingOptions, "resolved", of_a_later_release)
    assert run(*command, tmp_path / "audio") == 0 and "goes on with window_seconds set to 8" in caplog.text
    assert run(*command[:-1], tmp_path / "new.jsonl", tmp_path / "audio/a.wav") == 0
    first, second, new = (
        json.loads(x)["words"] for x in (out.read_text() + (tmp_path / "new.jsonl").read_text()).splitlines()
    )
    assert first == second != new


def test_a_cut_file_says_so_in_every_result_and_on_a_rerun(run, checkpoint, classifier, tmp_path, capsys, caplog):
    content = wav(tones("ab cd " * 10))
    data = write(
        tmp_path / "data", {"a.wav": content[: len(content) // 3], "metadata.csv": "file_name,text\na.wav,ab\n"}
    )
    (warning,) = Transcriber.from_pretrained(checkpoint).transcribe(data / "a.wav").warnings
    assert "cut short" in warning
    for name in ("transcribe", "evaluate", "align", "classify", "embed"):
        output = tmp_path / (name if name == "embed" else f"{name}.jsonl")
        for _ in range(2):
            caplog.clear()
            assert run(name, data, "--output", output, model=classifier if name == "classify" else checkpoint) == 0
            assert warning in caplog.text
        assert json.loads((output / "index.jsonl" if name == "embed" else output).read_text())["warnings"][0] == warning
    capsys.readouterr()
    assert run("evaluate", data, "--json") == 0 and json.loads(capsys.readouterr().out)["warnings"] == [warning]


def test_a_report_is_not_replaced_by_that_of_other_clips(run, corpus, data, tmp_path, capsys):
    command = ["evaluate", "--output", tmp_path / "a.csv"]
    assert run(*command, copy := shutil.copytree(corpus, tmp_path / "data")) == run(*command, copy) == 0
    assert "an earlier run had done" in capsys.readouterr().out
    assert run(*command, data) == run(*command, copy, "--normalization=none") == run(*command, copy, "--split=all") == 2
    assert run(*command, data, "--overwrite") == 0 and len((tmp_path / "a.csv").read_text().splitlines()) == 4
