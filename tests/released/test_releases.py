"""Programs written against a release still run, and what it stored still opens. It runs from the git history."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from functools import reduce

import pytest
import torch
from transformers import Data2VecAudioForCTC, Wav2Vec2ForSequenceClassification

import optimum_gaudi
from optimum_gaudi import GaudiSeq2SeqTrainingArguments, GaudiTrainingArguments, Transcriber
from optimum_gaudi.cli import main
from optimum_gaudi.data.corpora.layouts.common import _FLAGS
from optimum_gaudi.inference.options import DecodingOptions, RunOptions
from optimum_gaudi.jobs.evaluation import evaluate

from ..cli.test_safe_defaults import corpus_of
from ..helpers import (
    RANDOMNESS,
    ROOT,
    accept_any_alignment,
    assert_close,
    files_in,
    finetune,
    finetune_command,
    stock_model,
    weights,
    write_checkpoint,
    write_corpus,
)
from ..inference.ctc.frames import ARPA
from ..simulator import SITE, require_simulator, run_on_card
from ..whisper import write_whisper
from . import work

pytestmark = pytest.mark.slow
RUN = {"max_steps": 6, "save_steps": 4, "learning_rate": 1e-3, "do_train": True, "bf16": False}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return checked_out("a45a90b", tmp_path_factory.mktemp("release"))


def checked_out(commit, home):
    """A function that runs `work.py` on that commit's package."""
    archive = subprocess.run(["git", "archive", commit, "optimum_gaudi"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {commit} in the git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=home, check=True)

    def run(*paths, variables=(), **job):
        environment = os.environ | {"RELEASE": str(home), "PYTHONPATH": os.pathsep.join(map(str, [home, *paths]))}
        command = [sys.executable, work.__file__, json.dumps(job, default=str)]
        result = subprocess.run(command, cwd=home, env=environment | dict(variables), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-4000:]
        return result.stdout

    return run


@pytest.fixture(scope="module")
def stored(release, checkpoint, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    models = {"whisper": write_whisper(folder / "whisper"), "data2vec": write_checkpoint(folder / "data2vec")}
    stock_model(Data2VecAudioForCTC).save_pretrained(models["data2vec"])  # A weight norm cannot be pickled.
    short = write_corpus(folder / "short", ["A", "bb", "ccc d", "d a"] * 2, test_clips=0)
    runs = {
        "ctc": finetune_command(checkpoint, corpus, folder / "ctc", device="cpu", **RUN | RANDOMNESS),
        "seq2seq": finetune_command(models["whisper"], short, folder / "seq2seq", device="cpu", language="en", **RUN),
    }
    flags = [f"--model={checkpoint}", "--device=cpu", "--dtype=float32", f"--output={folder / 'texts.jsonl'}"]
    commands = [*runs.values(), ["transcribe", corpus / "clip00.wav", corpus / "clip01.wav", *flags]]
    whisper_flags = [f"--model={models['whisper']}", *flags[1:3], f"--output={folder / 'whisper.jsonl'}"]
    commands.append(["transcribe", corpus / "clip00.wav", corpus / "clip01.wav", *whisper_flags])
    helps = release(folder=folder, commands=commands, models=models, clip=corpus / "clip00.wav", interface=True)
    return folder, runs, flags, helps


def test_every_name_signature_and_flag_is_still_there(stored, capsys):
    folder, _, _, helps = stored
    now = work.signatures()
    for name, before in json.loads((folder / "signatures.json").read_text()).items():
        if name not in now:  # It is inherited now.
            now[name] = work.parameters_of(reduce(getattr, name.split("."), optimum_gaudi))
        if name.startswith(("GaudiTrainer.", "GaudiSeq2SeqTrainer.")):  # These pass the rest on to transformers.
            before, now[name] = ([p for p in each if not p[1].startswith("VAR")] for each in (before, now[name]))
            assert before[: len(now[name])] == now[name][: len(before)], name
        elif now[name] and now[name][-1][1] == "VAR_KEYWORD" and before[-1][1] != "VAR_KEYWORD":
            positional = [[p for p in each if p[1] == "POSITIONAL_OR_KEYWORD"] for each in (before, now[name])]
            assert positional[0] == positional[1], name
            accepted = {p[0] for p in now[name] + now["Transcriber.transcribe"] + work.parameters_of(evaluate)}
            assert {p[0] for p in before} <= accepted | {*DecodingOptions.declared(), *RunOptions.declared(), *_FLAGS}
        else:
            added = now[name][len(before) :]
            assert now[name][: len(before)] == before and all("_empty" not in each[2] for each in added), name
    work.print_every_flag()
    pages = [re.split(r"^usage: ", text, flags=re.M)[1:] for text in (helps, capsys.readouterr().out)]
    assert len(pages[0]) == 9
    for before, today in zip(*pages, strict=True):
        assert set(re.findall(r"\[(--[\w-]+)", before)) <= set(re.findall(r"\[(--[\w-]+)", today))


@pytest.mark.parametrize(("run", "kind"), [("ctc", GaudiTrainingArguments), ("seq2seq", GaudiSeq2SeqTrainingArguments)])
def test_a_checkpoint_resumes_to_the_weights_that_the_release_reached(stored, run, kind):
    folder, commands = stored[0] / run, stored[1]
    assert type(torch.load(folder / "training_args.bin", weights_only=False)) is kind
    reached, start = (
        {name: each.clone() for name, each in weights(path).items()} for path in (folder, folder / "checkpoint-4")
    )
    (folder / "model.safetensors").unlink()
    assert main([*commands[run], f"--resume_from_checkpoint={folder / 'checkpoint-4'}"]) == 0
    assert_same_change(weights(folder), reached, start)


@pytest.mark.parametrize("commit", ["a45a90b", "a692819"])
def test_a_run_resumes_with_the_clips_buckets_and_split_that_it_began_with(commit, checkpoint, tmp_path):
    data = corpus_of(tmp_path / "data", train=[25, 22, 3, 2, 1, 1, 0.6, 0.5, 0.5], dev=[0.4], test=[0.5, 0.6])
    shutil.copy(data / "test0.wav", data / "train8.wav")
    flags = RUN | {"per_device_train_batch_size": 2, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    flags |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "resume_from_checkpoint": True}
    command = finetune_command(checkpoint, data, out := tmp_path / "out", device="cpu", **flags)
    (home := tmp_path / "release").mkdir()
    checked_out(commit, home)(folder=tmp_path, commands=[command])
    unbroken, start = shutil.copytree(out, tmp_path / "unbroken"), weights(checkpoint)
    for lost in ((4, 6), (6,)):  # The second goes on from a checkpoint of today's.
        for step in lost:
            shutil.rmtree(out / f"checkpoint-{step}")
        assert main(command) == 0
        results = json.loads((out / "all_results.json").read_text())
        assert (results["train_samples"], results["validation_split"]) == (7, "test")
        assert_same_change(weights(out / "checkpoint-6"), weights(unbroken / "checkpoint-6"), start)
        plans = [
            json.loads((each / "checkpoint-6/gaudi_checkpoint.json").read_text())["run"] for each in (out, unbroken)
        ]
        assert plans[0] == plans[1]
    afresh = finetune(checkpoint, data, tmp_path / "new", **flags)
    assert (afresh["train_samples"], afresh["validation_split"]) == (8, "dev")


def assert_same_change(actual, expected, start):
    """Adam scales up rounding noise where a gradient is nil, so all weights are compared together."""
    changes = [torch.cat([(each[name] - start[name]).flatten() for name in start]) for each in (actual, expected)]
    assert (changes[0] - changes[1]).norm() < 0.05 * changes[1].norm()


@pytest.mark.parametrize("name", ["whisper", "data2vec"])
def test_a_pickled_model_and_transcript_load(stored, corpus, name):
    model, transcript = pickle.loads((stored[0] / f"{name}.pickle").read_bytes())
    loaded = Transcriber.from_pretrained(stored[0] / name, device="cpu", dtype="float32")
    assert type(model) is type(loaded.model)
    assert_close(model.state_dict(), loaded.model.state_dict(), 0)
    options = {"vad": False, "temperature": 0} if name == "whisper" else {}
    again = Transcriber(model, loaded.feature_extractor, loaded.tokenizer, **options).transcribe(corpus / "clip00.wav")
    assert again == transcript and all(segment.avg_logprob is None for segment in transcript.segments or ())


def test_a_whisper_that_was_only_unpickled_generates_statically(stored):
    script = """
import pickle, sys, torch
model, _ = pickle.load(open(sys.argv[1], "rb"))
model.generate(torch.randn(1, 10, 100))
assert model.static_decoder.counts.steps > 0
"""
    subprocess.run([sys.executable, "-c", script, stored[0] / "whisper.pickle"], cwd=ROOT, check=True)


def test_a_job_goes_on_from_its_journal(stored, corpus, caplog):
    folder, _, flags, _ = stored
    finished = (folder / "texts.jsonl").read_text()
    assert main(["transcribe", *(str(corpus / f"clip0{index}.wav") for index in range(3)), *flags]) == 0
    text = (folder / "texts.jsonl").read_text()
    assert "Skipping 2 of 3 clips" in caplog.text and text.startswith(finished) and text.count("\n") == 3


def test_a_whisper_job_goes_on_with_the_decoding_that_it_began_with(stored, corpus, tmp_path):
    output = stored[0] / "whisper.jsonl"
    flags = [f"--model={stored[0] / 'whisper'}", *stored[2][1:3]]
    clips = [str(corpus / "clip00.wav"), str(corpus / "clip01.wav")]
    for count in range(2):  # The second finds the journal in today's format.
        clips.append(str(shutil.copy(clips[count], tmp_path / f"copy{count}.wav")))
        assert main(["transcribe", *clips, *flags, f"--output={output}"]) == 0
    assert main(["transcribe", *clips[:2], *flags, f"--output={tmp_path / 'new.jsonl'}"]) == 0
    old, new = ([json.loads(row)["text"] for row in file.open()] for file in (output, tmp_path / "new.jsonl"))
    assert old[2:] == old[:2] != new


def test_every_job_of_a692819_goes_on(checkpoint, tmp_path, caplog, monkeypatch):
    accept_any_alignment(monkeypatch)
    stock_model(Wav2Vec2ForSequenceClassification).save_pretrained(labeller := write_checkpoint(tmp_path / "labeller"))
    data, whisper = (
        write_corpus(tmp_path / "data", ["ab", "cd", "da"], test_clips=0),
        write_whisper(tmp_path / "whisper"),
    )
    (tmp_path / "lm.arpa").write_text(ARPA)
    jobs = {
        "a.jsonl": ["transcribe", "--model", checkpoint, "--lm", tmp_path / "lm.arpa", "--hotwords", "a, b", "c"],
        "srt": ["transcribe", "--model", checkpoint, "--format=srt", "--window_seconds=2", "--channel=0"],
        "b.txt": ["transcribe", "--model", whisper, "--no_vad", "--temperature", "0", "0.5", "--prompt=a"],
        "c.txt": ["transcribe", "--model", whisper, "--language=de", "--word_timestamps", "--beam_size=2"],
        "vtt": ["transcribe", "--model", whisper, "--format=vtt", "--temperature=0"],
        "ctm": ["align", "--model", checkpoint, "--format=ctm"],
        "d.txt": ["classify", "--model", labeller, "--top_k=1"],
        "npy": ["embed", "--model", checkpoint, "--layer=1"],
    }

    def commands(folder):
        flags = ["--device=cpu", "--dtype=float32", "--batch_size=1"]
        return [list(map(str, [x[0], data, *x[1:], *flags, "--output", folder / name])) for name, x in jobs.items()]

    rows = (data / "metadata.csv").read_text()
    (data / "metadata.csv").write_text("".join(rows.splitlines(keepends=True)[:-1]))
    (home := tmp_path / "release").mkdir()
    checked_out("a692819", home)(folder=tmp_path, commands=commands(tmp_path / "old"))
    begun = files_in(tmp_path / "old")
    (data / "metadata.csv").write_text(rows)
    for words in commands(tmp_path / "old"):
        caplog.clear()
        assert main(words) == 0 and "Skipping 2 of 3 clips" in caplog.text and "goes on with" not in caplog.text, words
    assert main([*commands(tmp_path / "old")[2], "--language=de"]) == 2
    ended = files_in(tmp_path / "old")
    assert all(ended[name].startswith(content) for name, content in begun.items()) and len(ended) == len(begun) + 4
    assert {ended[name].count(b"\n") for name in ("a.jsonl", "b.txt", "c.txt", "d.txt", "npy/index.jsonl")} == {3}


@pytest.mark.parametrize(
    ("mode", "fused"),
    [("eager", True), *(pytest.param("lazy", fused, marks=pytest.mark.long) for fused in (True, False))],
)
def test_a_cards_run_with_a_head_only_phase_resumes(release, checkpoint, corpus, tmp_path, mode, fused):
    require_simulator()
    flags = RUN | RANDOMNESS | {"head_only_steps": 3, "max_graphs": 1}
    card = {"SIMULATED_GAUDI_LEVEL": "documented", "PT_HPU_LAZY_MODE": str(int(mode == "lazy"))}
    release(SITE, variables=card, folder=tmp_path, commands=[finetune_command(checkpoint, corpus, tmp_path, **flags)])
    shutil.rmtree(tmp_path / "checkpoint-6")
    command = finetune_command(checkpoint, corpus, tmp_path, resume_from_checkpoint=True, use_fused_adam=fused, **flags)
    run_on_card("-m", "optimum_gaudi", *command, mode=mode)
    state = torch.load(tmp_path / "checkpoint-6/optimizer.pt", map_location="cpu")["state"].values()
    assert sorted(int(each["step"]) for each in state) == [3] * (len(state) - 2) + [6] * 2
