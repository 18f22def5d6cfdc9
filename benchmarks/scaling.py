"""Time and peak memory as the input grows tenfold. Each measurement is a process of its own.

Usage: python benchmarks/scaling.py planning|folder
       python benchmarks/scaling.py corpus CORPUS MODEL
       python benchmarks/scaling.py long CORPUS MODEL [MINUTES [FLAG...]]

planning: from a CSV manifest of 100,000 and 1,000,000 rows with durations to a bucket plan.
folder:   the same from a folder of 10,000 and 100,000 clips with a .txt beside each, whose headers are read.
corpus:   one epoch of finetune, and evaluate, on 40 clips of CORPUS and on the same listed ten times.
long:     transcribe on the clips of CORPUS joined into MINUTES (6) and into ten times as many.
"""

import csv
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import soundfile

from optimum_gaudi.data.audio.waveforms import load, sample_count
from optimum_gaudi.data.batching.buckets import plan_buckets
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions

COMMAND = ("-m", "optimum_gaudi")


def measure(*words: object) -> tuple[float, float]:
    """Seconds and megabytes of `python WORDS...`."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(errors)
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def compare(title: str, small: tuple[float, float], large: tuple[float, float]) -> None:
    print(f"{title}: {small[0]:.1f} to {large[0]:.1f} s (x{large[0] / small[0]:.1f}), ", end="")
    print(f"{small[1]:.0f} to {large[1]:.0f} MB ({large[1] / small[1] - 1:+.1%})")


def plan(manifest: str) -> None:
    clips = Corpus.open(manifest, ReadOptions()).select()
    for clip in clips:
        clip.trust_stated_duration()
    plan_buckets([sample_count(clip, 16_000) for clip in clips], 8, 8)


def planning(scratch: Path) -> None:
    results, draw = [], random.Random(0)
    for rows in (100_000, 1_000_000):
        with (scratch / "metadata.csv").open("w") as file:
            file.write("file_name,duration,text\n")
            for row in range(rows):
                seconds = draw.uniform(1, 20)
                file.write(f"clips/{row // 1000}/{row}.flac,{seconds:.3f},{'some words ' * int(seconds + 1)}\n")
        results.append(measure(__file__, "plan", scratch / "metadata.csv"))
    compare("planning", *results)


def folder(scratch: Path) -> None:
    results = []
    for first, end in ((0, 10_000), (10_000, 100_000)):
        for number in range(first, end):
            (speaker := scratch / str(number // 1000)).mkdir(exist_ok=True)
            soundfile.write(speaker / f"{number}.wav", [0.0] * (400 + number % 100), 16_000)
            (speaker / f"{number}.txt").write_text("some words " * 10)
        os.sync()
        results.append(measure(__file__, "plan", scratch))
    compare("folder", *results)


def corpus(scratch: Path, data: str, model: str) -> None:
    clips, training, evaluation = Corpus.open(data, ReadOptions()).select(), [], []
    for copies in (1, 10):
        with (scratch / "metadata.csv").open("w", newline="") as file:
            rows = [(os.path.abspath(clip.audio), clip.text) for clip in clips[:: len(clips) // 40][:40]] * copies
            csv.writer(file).writerows([("file_name", "text"), *rows])
        flags = [
            f"--output_dir={scratch / str(copies)}",
            "--num_train_epochs=1",
            "--save_strategy=no",
            "--report_to=none",
        ]
        training.append(
            measure(*COMMAND, "finetune", f"--model_name_or_path={model}", f"--dataset_name={scratch}", *flags)
        )
        evaluation.append(measure(*COMMAND, "evaluate", scratch, "--model", model))
    compare("finetune", *training)
    compare("evaluate", *evaluation)


def long(scratch: Path, data: str, model: str, shorter: str = "6", *flags: str) -> None:
    clips, results = Corpus.open(data, ReadOptions()).select(), []
    for minutes in (int(shorter), 10 * int(shorter)):
        with soundfile.SoundFile(scratch / "long.flac", "w", 16_000, 1) as file:
            for clip in itertools.takewhile(lambda _, end=minutes * 960_000: file.frames < end, itertools.cycle(clips)):
                file.write(load(clip, 16_000)[: minutes * 960_000 - file.frames])
        output = scratch / f"{minutes}.jsonl"
        command = ["transcribe", scratch / "long.flac", "--model", model, "--output", output, *flags]
        results.append(measure(*COMMAND, *command))
        assert json.loads(output.read_text())["duration"] == 60 * minutes
    compare("transcribe", *results)


if __name__ == "__main__":
    if sys.argv[1:2] == ["plan"]:
        plan(sys.argv[2])
    elif job := {"planning": planning, "folder": folder, "corpus": corpus, "long": long}.get("".join(sys.argv[1:2])):
        with tempfile.TemporaryDirectory() as folder:
            job(Path(folder), *sys.argv[2:])
    else:
        sys.exit(__doc__)
