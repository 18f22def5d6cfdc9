"""Jobs, calls and training on workers. The oracle is the same work in one process."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import optimum_gaudi
from optimum_gaudi import AudioError
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.inference.engine.rows import RowBatcher
from optimum_gaudi.inference.pipelines import base
from optimum_gaudi.inference.pipelines.ctc.decoding import Transcription
from optimum_gaudi.workers import patience

from ..inference.test_engine import AUDIO, finish, online, transcriber, whisper  # noqa: F401
from ..inference.test_transcriber import load
from ..processes import Noted, start_process
from .test_pool import crash, hang, needs_linux

# ruff: noqa: F811

pytestmark = [needs_linux, pytest.mark.slow]
CLIPS = [AUDIO[700 * number :][: 6000 + 900 * number] for number in range(24)]


@pytest.fixture(autouse=True)
def as_many_hosts_as_beside_a_card(monkeypatch):
    monkeypatch.setattr(base, "_CPU_CORES_PER_HOST_WORKER", 1)


def pids_in(monkeypatch, owner, name):
    pids, method = Noted(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: pids.append(os.getpid()) or method(*args))
    return pids


def fault_in(monkeypatch, owner, name, fault, when):
    method, parent = getattr(owner, name), os.getpid()
    monkeypatch.setattr(owner, name, lambda *args: fault() if os.getpid() != parent and when(*args) else method(*args))


def children_of(pid):
    return [
        int(each) for task in Path(f"/proc/{pid}/task").iterdir() for each in (task / "children").read_text().split()
    ]


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@pytest.mark.parametrize("kind", ["ctc", "search", "whisper"])
def test_any_number_of_workers_gives_the_same_transcripts(kind, checkpoint, whisper, monkeypatch):
    options = {"batch_size": 2, "window_seconds": 1, "hotwords": ["dab"] * (kind == "search")}
    model, options = (whisper, {"temperature": 0, "language": "en"}) if kind == "whisper" else (checkpoint, options)
    expected = load(model, workers=0, **options).transcribe(clips := [*CLIPS, np.tile(AUDIO, 3)])
    computing = pids_in(monkeypatch, RowBatcher, "compute")
    for workers in (1, 3):
        found = load(model, workers=workers, **options).transcribe(clips)
        assert [(each.text, each.words) for each in found] == [(each.text, each.words) for each in expected]
        assert len(set(computing) - {str(os.getpid())}) == (workers if workers > 1 and kind != "whisper" else 0)
    assert len({each.text for each in expected}) > 2


def test_one_clip_and_a_model_with_a_hook_stay_in_the_callers_process(checkpoint, monkeypatch):
    torch.set_num_threads(2)
    transcriber, launching, seen = load(checkpoint, batch_size=1), pids_in(monkeypatch, RowBatcher, "_launch"), []
    transcriber(AUDIO)
    transcriber.model.lm_head.register_forward_hook(lambda *_: seen.append(1))
    transcriber(CLIPS * 2)
    assert set(launching) == {str(os.getpid())} and len(seen) == 48 and torch.get_num_threads() == 2


def test_weights_that_change_between_two_results_reach_the_workers(checkpoint):
    transcriber = load(checkpoint, workers=2, batch_size=1)
    next(results := transcriber.transcribe_many(CLIPS * 4))
    transcriber.model.train().lm_head.bias.data[transcriber.tokenizer.pad_token_id] += 1e4
    assert [each.text for each in results][-10:] == [""] * 10


@pytest.mark.parametrize(
    ("place", "fault", "words"),
    [("open", crash, "crashed"), ("blocks", crash, "crashed"), ("blocks", hang, "hung")],
    ids=["header", "decoding", "hanging"],
)
def test_a_file_that_kills_its_worker_fails_alone(checkpoint, corpus, tmp_path, monkeypatch, place, fault, words):
    optimum_gaudi.transcribe(checkpoint, corpus, tmp_path / "all.jsonl", batch_size=1, workers=0)
    monkeypatch.setattr(patience, "SECONDS", 0.2 if fault is hang else 60)
    fault_in(monkeypatch, Utterance, place, fault, lambda clip, *_: clip.id == "clip03")
    report = optimum_gaudi.transcribe(checkpoint, corpus, tmp_path / "a.jsonl", batch_size=1, workers=2)
    (failure,) = report["failed"]
    assert failure["id"] == "clip03" and f"clip03.wav {words}" in failure["detail"]
    expected = [line for line in (tmp_path / "all.jsonl").read_text().splitlines() if "clip03" not in line]
    assert (tmp_path / "a.jsonl").read_text().splitlines() == expected


def test_a_clip_that_kills_the_models_worker_fails_alone(checkpoint, monkeypatch):
    expected = load(checkpoint, workers=0)(CLIPS)
    fault_in(monkeypatch, RowBatcher, "compute", crash, lambda _, chunks, __: 9600 in [x.samples for x in chunks])
    found = list(load(checkpoint, workers=2, batch_size=2).transcribe_many(CLIPS))
    assert isinstance(error := found.pop(4), AudioError) and "ran the model on Clip 4 crashed" in str(error)
    assert [each.text for each in found] == expected[:4] + expected[5:]


def test_a_request_whose_worker_is_killed_midway_begins_again_and_repeats_no_delta(transcriber):
    expected, deltas = transcriber(audio := np.tile(AUDIO, 12)), []
    with online(transcriber, workers=1) as engine:
        (request := transcriber._pipeline.request(transcriber._clip(audio, "a", None, None))).on_delta = deltas.append
        engine.add(request)
        while len(deltas) < 2:
            engine.step()
        assert request.outcome is None
        os.kill(killed := engine.hosts.pids[0], signal.SIGKILL)
        assert finish(engine, request).text == expected and engine.hosts.pids != [killed]
    assert expected.startswith("".join(deltas)) and len("".join(deltas)) > len(expected) // 2


def test_a_fault_of_ours_on_a_worker_is_raised(checkpoint, monkeypatch):
    fault_in(monkeypatch, Transcription, "result", lambda: 1 / 0, lambda *_: True)
    with pytest.raises(ZeroDivisionError):
        load(checkpoint, workers=1)(CLIPS)


def endless_job(checkpoint, corpus, folder):
    os.setsid()
    RowBatcher.compute = lambda *_: (folder / str(os.getpid())).touch() or hang()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        optimum_gaudi.transcribe(checkpoint, corpus, folder / "out/a.jsonl", batch_size=1, workers=2)
    sys.exit(len(children_of(os.getpid())))


@pytest.mark.parametrize("ending", ["Ctrl-C", "kill"])
def test_no_process_and_no_shared_memory_is_left(checkpoint, corpus, tmp_path, ending):
    job, deadline = start_process(endless_job, checkpoint, corpus, tmp_path), time.monotonic() + 60
    try:
        while len(list(tmp_path.glob("[0-9]*"))) < 2:
            assert time.monotonic() < deadline and job.is_alive()
            time.sleep(0.02)
        workers = children_of(job.pid)
        maps = "".join(Path(f"/proc/{each}/maps").read_text() for each in workers)
        assert len(workers) == 3 and not re.search(r"/dev/shm/(?!sem\.)", maps)  # tqdm has a semaphore there.
        os.killpg(job.pid, signal.SIGINT) if ending == "Ctrl-C" else job.kill()
        job.join(30)
        assert job.exitcode == (0 if ending == "Ctrl-C" else -signal.SIGKILL)
        while any(map(is_running, workers)):
            assert time.monotonic() < deadline
            time.sleep(0.02)
    finally:
        job.kill()


def test_a_script_needs_no_guard_and_no_file(checkpoint, corpus):
    """From standard input, as in a notebook, there is no main module that a worker could import."""
    script = f"""import glob, optimum_gaudi
print("once")
print(len(optimum_gaudi.Transcriber.from_pretrained({str(checkpoint)!r}, workers=2, batch_size=1)(glob.glob("*.wav"))))
"""
    result = subprocess.run([sys.executable, "-"], input=script, cwd=corpus, capture_output=True, text=True)
    assert result.stdout == "once\n19\n", result.stderr


def trained(checkpoint, corpus, folder, **flags):
    flags |= {"max_steps": 6, "per_device_train_batch_size": 4, "use_cpu": True, "speed_factors": [0.9, 1.1]}
    optimum_gaudi.finetune(checkpoint, corpus, folder, **flags)
    return load_file(folder / "model.safetensors")


def test_training_is_the_same_bit_for_bit_also_when_resumed(checkpoint, corpus, tmp_path, monkeypatch):
    expected = trained(checkpoint, corpus, tmp_path / "a", workers=0, save_steps=2)
    reading = pids_in(monkeypatch, Utterance, "blocks")
    for name, flags in (("b", {}), ("c", {"resume_from_checkpoint": str(tmp_path / "a/checkpoint-2")})):
        found = trained(checkpoint, corpus, tmp_path / name, workers=3, **flags)
        assert all(found[key].equal(value) for key, value in expected.items())
        assert str(os.getpid()) not in reading[-12:] and not any(map(is_running, reading[-12:]))


def test_in_training_such_a_file_becomes_filler(checkpoint, corpus, tmp_path, monkeypatch):
    fault_in(monkeypatch, Utterance, "blocks", crash, lambda clip, _: clip.id == "clip03")
    trained(checkpoint, corpus, tmp_path / "a", workers=2)
    rows = [json.loads(line) for line in (tmp_path / "a/left_out.jsonl").read_text().splitlines()]
    assert {row["id"] for row in rows} == {"clip03"} and "crashed" in rows[0]["detail"]
