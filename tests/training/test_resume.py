"""Killing real training processes, and continuing their runs."""

import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys

import pytest

from optimum_gaudi.cli import main
from optimum_gaudi.data.batching import loading
from optimum_gaudi.training.checkpoints import store
from optimum_gaudi.training.trainer import GaudiTrainer

from ..helpers import RANDOMNESS, assert_close, finetune, finetune_command, history, weights
from ..processes import run_processes

# 14 clips make 7 batches, so each epoch ends on a short step.
RUN = RANDOMNESS | {
    "max_steps": 10,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-2,
    "save_steps": 3,
    "save_total_limit": 1,
    "do_train": True,
    "disable_tqdm": True,
}


def command(checkpoint, corpus, output, **flags):
    flags = RUN | {"device": "cpu", "bf16": False} | flags
    return [
        *finetune_command(checkpoint, corpus, output, **flags),
        "--overwrite_output_dir",
        "--resume_from_checkpoint",
    ]


@pytest.fixture(scope="module")
def unbroken(checkpoint, corpus, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    assert run_processes(run, command(checkpoint, corpus, output)) == [0]
    return output


def run(words, signal_at_batch=None, kill_at_file_event=None, largest_file=None, fatal_limit=False):
    """The command, in a process that meets some misfortune."""
    if signal_at_batch:
        (number, batch, whom), batches, step = signal_at_batch, itertools.count(), GaudiTrainer.training_step
        os.setpgid(0, 0)

        def training_step(*args):
            if next(batches) == batch and os.environ.get("RANK") != "0":
                os.killpg(os.getpid(), number) if whom == "group" else os.kill(os.getpid(), number)
            return step(*args)

        GaudiTrainer.training_step = training_step
    if kill_at_file_event is not None:
        events = itertools.count()

        def hook(event, details):
            changes = event in ("os.rename", "os.mkdir", "shutil.rmtree") or (
                event == "open" and "w" in str(details[1])
            )
            if changes and "checkpoint-" in str(details[0]) and next(events) == kill_at_file_event:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
    if largest_file:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal_limit else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    sys.exit(main(words))


def assert_same_run(output, unbroken):
    assert_close(weights(output), weights(unbroken), 0)
    assert history(output)[-1]["train_loss"] == pytest.approx(history(unbroken)[-1]["train_loss"])
    assert history(output)[-1]["epoch"] == history(unbroken)[-1]["epoch"]
    assert [path.name for path in output.glob("*checkpoint-*")] == ["checkpoint-10"]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_after_sigkills_in_steps_and_saves_it_ends_bit_for_bit_as_if_unbroken(
    checkpoint, corpus, unbroken, tmp_path, seed
):
    draw, words = random.Random(seed), command(checkpoint, corpus, tmp_path)
    killed = [-signal.SIGKILL]
    assert run_processes(run, words, signal_at_batch=(signal.SIGKILL, draw.randrange(10), "self")) == killed
    assert run_processes(run, words, kill_at_file_event=draw.randrange(30)) == killed
    assert run_processes(run, words) == [0]
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("file", "dies"),
    [
        ("model.safetensors", False),
        ("optimizer.pt", True),
        pytest.param("model.safetensors", True, marks=pytest.mark.slow),
        pytest.param("optimizer.pt", False, marks=pytest.mark.slow),
    ],
)
def test_a_full_disk_leaves_the_previous_checkpoint_whole(checkpoint, corpus, unbroken, tmp_path, file, dies):
    words = command(checkpoint, corpus, tmp_path)
    run_processes(run, words, signal_at_batch=(signal.SIGKILL, 7, "self"))
    before = {path: path.read_bytes() for path in (tmp_path / "checkpoint-3").iterdir()}
    limit = len(before[tmp_path / "checkpoint-3" / file]) - 100
    assert run_processes(run, words, largest_file=limit, fatal_limit=dies) == [-signal.SIGXFSZ if dies else 2]
    assert {path: path.read_bytes() for path in before} == before
    assert (tmp_path / "checkpoint-6").exists() == dies
    assert run_processes(run, words) == [0]
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(("batch", "step", "workers"), [(2, 2, 0), (6, 4, 1)])
def test_sigterm_to_the_whole_job_saves_and_exits(checkpoint, corpus, unbroken, tmp_path, batch, step, workers):
    words = command(
        checkpoint, corpus, tmp_path, dataloader_num_workers=workers, dataloader_persistent_workers=workers > 0
    )
    assert run_processes(run, words, signal_at_batch=(signal.SIGTERM, batch, "group")) == [143]
    assert [path.name for path in tmp_path.iterdir()] == [f"checkpoint-{step}"]
    assert run_processes(run, words) == [0]
    assert_same_run(tmp_path, unbroken)


def test_skipped_audio_is_not_decoded_and_a_finished_run_takes_no_step(checkpoint, corpus, tmp_path, monkeypatch):
    finetune(checkpoint, corpus, tmp_path, **RUN | {"save_total_limit": None})
    finished, load, decoded = (tmp_path / "model.safetensors").read_bytes(), loading.load, []
    monkeypatch.setattr(loading, "load", lambda clip, rate: decoded.append(clip) or load(clip, rate))
    for resume, clips in ((True, 0), (tmp_path / "checkpoint-9", 4)):
        finetune(checkpoint, corpus, tmp_path, resume_from_checkpoint=resume, **RUN | {"save_total_limit": None})
        assert (len(decoded), (tmp_path / "model.safetensors").read_bytes()) == (clips, finished)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"max_train_samples": 13}, "corpus"),
        ({"chars_to_ignore": "d"}, "corpus"),
        ({"max_graphs": 1}, "bucket plan"),
        ({"per_device_train_batch_size": 3}, "bucket plan"),
        ({"gradient_accumulation_steps": 1}, "gradient accumulation"),
        ({"seed": 1}, "seed"),
    ],
)
def test_a_changed_run_is_refused_by_name(checkpoint, corpus, unbroken, tmp_path, capsys, change, name):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    words = command(checkpoint, corpus, tmp_path, **change)
    assert main(words) == 2
    assert f"the {name} has changed from" in capsys.readouterr().err.splitlines()[-1]
    assert main([*words, "--ignore_data_skip"]) == 0


def test_a_moved_corpus_and_a_checkpoint_of_another_trainer_resume(checkpoint, corpus, unbroken, tmp_path, caplog):
    output, moved = shutil.copytree(unbroken, tmp_path / "run"), shutil.copytree(corpus, tmp_path / "moved")
    assert main(command(checkpoint, moved, output)) == 0
    (output / "checkpoint-10" / store.RECORD).unlink()
    assert main(command(checkpoint, moved, output, max_steps=11)) == 0
    assert caplog.text.count("Resuming from") == 2


def test_a_checkpoint_that_was_being_saved_again_comes_back(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run") / "checkpoint-10"
    record = store.read_record(folder)
    store.begin(folder)
    assert store.read_record(folder) is None
    store.recover(folder.parent)
    assert store.read_record(folder) == record == json.loads((folder / store.RECORD).read_text())
    (folder / "optimizer.pt").write_bytes(b"cut short")
    assert store.read_record(folder) is None
