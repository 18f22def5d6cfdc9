"""What a stream costs: its start by the corpus's size, a resume by the step, and its steps beside planned ones.

Usage: python benchmarks/streams.py TINY_CTC_MODEL [--clips 1000000] [--steps 10000] [--speech CORPUS]

The corpora are links to ten tar shards of noise, in clips of under a second. With --speech, only the rate of steps is
measured, on that corpus's files and on tars of them. Linux only.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions

PER_SHARD, DISTINCT = 1000, 10
# It runs the command, and notes from the first step on what the process has used.
WATCHED = """
import json, sys, time
from pathlib import Path
from optimum_gaudi.cli import main
from optimum_gaudi.data.streams import survey
from optimum_gaudi.recipes.recipe import Recipe
from optimum_gaudi.training.batches.planned import PlannedBatches
import fsspec.implementations.local as local
notes, began = {"manifests": 0.0, "bytes": 0}, time.perf_counter()
read, manifests, for_training = local.LocalFileOpener.read, survey.Survey._read_manifests, PlannedBatches.for_training
def counted(file, *size):
    content = read(file, *size)
    notes["bytes"] += len(content) * file.path.endswith(".tar")
    return content
def timed(own):
    started = time.perf_counter()
    manifests(own)
    notes["manifests"] += time.perf_counter() - started
def noted(batches, inputs):
    notes.setdefault("first_step", time.perf_counter() - began - notes["manifests"])
    return for_training(batches, inputs)
local.LocalFileOpener.read, survey.Survey._read_manifests, PlannedBatches.for_training = counted, timed, noted
assert main(sys.argv[1:]) == 0
peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
print(json.dumps(notes | {"megabytes": peak}))
"""


def add_clip(archive: tarfile.TarFile, file: Path, text: str) -> None:
    archive.add(file, file.name)
    (member := tarfile.TarInfo(f"{file.stem}.txt")).size = len(text.encode())
    archive.addfile(member, io.BytesIO(text.encode()))


def write_speech(corpus: str, folder: Path) -> tuple[Path, Path]:
    """A manifest of its files, and tars of the same clips."""
    clips = list[Any](Corpus.open(corpus, ReadOptions()).select())
    (tars := folder / "tars").mkdir()
    for number in range(DISTINCT):
        with tarfile.open(tars / f"{number}.tar", "w", dereference=True) as archive:
            for clip in clips[number::DISTINCT]:
                add_clip(archive, Path(clip.audio), clip.text)
    rows = ({"audio_filepath": os.path.abspath(x.audio), "duration": x.duration, "text": x.text} for x in clips)
    (files := folder / "files.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return files, tars


def write_sources(folder: Path) -> list[list[dict[str, Any]]]:
    """The shards, and their clips as files too."""
    random, shards = np.random.default_rng(0), []
    for number in range(DISTINCT):
        shards.append(rows := [])
        with tarfile.open(folder / f"{number}.tar", "w") as archive:
            for name in (f"c{number}-{index}" for index in range(PER_SHARD)):
                samples, text = (
                    random.normal(0, 0.1, random.integers(4000, 16_000)),
                    "".join(random.choice([*"ABCD"], 3)),
                )
                soundfile.write(folder / f"{name}.wav", samples, 16_000)
                add_clip(archive, folder / f"{name}.wav", text)
                rows.append({"audio_filepath": f"{name}.wav", "duration": len(samples) / 16_000, "text": text})
    (folder / "files.jsonl").write_text("".join(json.dumps(row) + "\n" for rows in shards for row in rows))
    return shards


def linked(sources: Path, shards: list[list[dict[str, Any]]], clips: int, has_manifest: bool) -> Path:
    (folder := sources.with_name(f"{clips}-{has_manifest}")).mkdir()
    with (folder / ("tarred_audio_manifest.json" if has_manifest else ".unused")).open("w") as manifest:
        for number in range(clips // PER_SHARD):
            os.link(sources / f"{number % DISTINCT}.tar", folder / f"audio_{number}.tar")
            rows = shards[number % DISTINCT] if has_manifest else ()
            manifest.writelines(json.dumps(row | {"shard_id": number}) + "\n" for row in rows)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("--clips", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--speech")
    options = parser.parse_args()

    def run(corpus: Path, output: Path, *flags: object) -> dict[str, Any]:
        words = ["finetune", "--model_name_or_path", options.model, "--dataset_name", corpus, "--output_dir", output]
        command = [sys.executable, "-c", WATCHED, *map(str, [*words, "--device", "cpu", "--report_to", "none", *flags])]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1]) | json.loads((output / "all_results.json").read_text())

    def compare(files: Path, tars: Path, steps: int) -> None:
        for _ in range(3):
            flags = "--max_steps", steps, "--save_strategy", "no"
            rates = [run(corpus, Path(scratch, f"rate{time.time_ns()}"), *flags) for corpus in (files, tars)]
            planned, streamed = (each["train_audio_seconds_per_second"] for each in rates)
            print(
                f"Audio seconds per second: planned {planned:.0f}, streamed {streamed:.0f} ({streamed / planned:.2f})"
            )

    with tempfile.TemporaryDirectory() as scratch:
        if options.speech:
            compare(*write_speech(options.speech, Path(scratch)), 100)
            return
        (sources := Path(scratch, "sources")).mkdir()
        shards, corpora = write_sources(sources), {}
        for has_manifest in (False, True):
            for clips in (DISTINCT * PER_SHARD, options.clips):
                corpus = corpora[has_manifest, clips] = linked(sources, shards, clips, has_manifest)
                found = run(corpus, Path(scratch, f"start{time.time_ns()}"), "--max_steps", 3)
                print(
                    f"{clips:,} clips {'with' if has_manifest else 'without'} a manifest: {found['megabytes']:.0f} MB, "
                    f"first step after {found['first_step']:.1f} s and {found['manifests']:.1f} s for manifests"
                )
        large, small = corpora[False, options.clips], corpora[False, DISTINCT * PER_SHARD]
        for steps in (100, options.steps):
            flags = "--per_device_train_batch_size", 2, "--resume_from_checkpoint", "--save_steps", steps
            run(large, output := Path(scratch, f"resumed{steps}"), *flags, "--max_steps", steps)
            read = run(large, output, *flags, "--max_steps", steps + 20)["bytes"]
            print(f"Resuming at step {steps:,} for 20 more reads {read / 2**20:.0f} MB of audio")
        compare(sources / "files.jsonl", small, 750)


if __name__ == "__main__":
    main()
