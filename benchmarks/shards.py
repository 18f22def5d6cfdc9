"""Tar shards, S3, large listings and Dask. It needs the tests' packages, and uses only loopback.

python -m benchmarks.shards formats CORPUS    the same clips as files, as each tar format and in S3
python -m benchmarks.shards listing CORPUS    one shard of a manifest of 100,000 and 1,000,000 clips, and their merge
python -m benchmarks.shards dask CORPUS       one and two workers of one thread each
"""

import argparse
import json
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import soundfile

import optimum_gaudi
from optimum_gaudi.data.audio.waveforms import load
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.jobs.commands import model_of, run_job
from optimum_gaudi.jobs.driver import Job
from optimum_gaudi.tools.benchmark.stand_in import StandIn, install
from tests.helpers import write_checkpoint
from tests.shards.formats import write_nemo, write_shar, write_webdataset
from tests.shards.s3 import S3

MODEL = "facebook/wav2vec2-base-960h"
SPEED = 1000
"""Of the stand-in, in seconds of padded audio per second."""


def formats(clips, scratch):
    """Texts are a small random model's, which any changed sample alters. Speed is with a stand-in device."""
    places = {name: scratch / name for name in ("files", "WebDataset", "NeMo", "Shar")}
    for folder in places.values():
        folder.mkdir()
    copies = [Utterance(clip.id, str(places["files"] / f"{clip.id}.flac"), clip.text) for clip in clips]
    for clip, copy in zip(clips, copies, strict=True):
        soundfile.write(copy.audio, load(clip, 16_000), 16_000)  # Shar encodes its audio again.
    write_webdataset(copies, places["WebDataset"], 100)
    write_nemo(copies, places["NeMo"], 100)
    write_shar(copies, places["Shar"], 100, "flac")
    with S3() as s3, pytest.MonkeyPatch.context() as patch:
        s3.reset(patch)
        places |= {f"{name} in S3": s3.put(places[name], name) for name in ("files", "WebDataset")}
        small, texts = write_checkpoint(scratch / "model"), {}
        for name, place in places.items():
            optimum_gaudi.transcribe(small, place, output := scratch / f"{name}.txt", batch_size=1)
            texts[name] = output.read_text().splitlines()
            print(f"{name}: {sum(map(str.__eq__, texts[name], texts['files']))} of {len(clips)} texts are the files'")
        print(len({line.split("\t")[1] for line in texts["files"]}), "different texts")
        model, s3.delay = model_of(MODEL, {"dtype": "float32"}), 0.05
        install(device := StandIn(), pipeline := model.recognizer())
        job = Job.of(model, model.recognizer_kind, lambda _: pipeline, None, job="transcribe")
        for place in (places["files"], places["NeMo"]):  # Each has shapes of its own to warm up.
            run_job(job, place, scratch / f"warm-{place.name}.jsonl", {"format": None})
        seconds = {name: [] for name in places}
        for turn in range(3):
            for name, place in places.items():
                device.start(1 / SPEED / 16_000)
                started = time.perf_counter()
                run_job(job, place, scratch / f"{turn}-{name}.jsonl", {"format": None})
                seconds[name].append(time.perf_counter() - started)
        files = statistics.median(seconds["files"])
        print(f"Files take {files:.1f} s:", *(f"{x} {files / statistics.median(seconds[x]):.2f}" for x in places))


def measured(*words):
    process = subprocess.Popen([sys.executable, "-m", "optimum_gaudi", *map(str, words)], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    return f"status {status}, {usage.ru_utime + usage.ru_stime:.1f} CPU s, {usage.ru_maxrss // 1024} MB"


def listing(clips, scratch):
    """Only the first shard's 100 files exist. The other shards are copies of it, for the merge."""
    model = write_checkpoint(scratch / "model")
    for number, clip in enumerate(clips[:100]):
        shutil.copy(clip.audio, scratch / f"{number}.mp3")
    for count in (100, 100_000, 1_000_000):
        rows = (json.dumps({"audio_filepath": f"{number}.mp3", "duration": 8}) + "\n" for number in range(count))
        (manifest := scratch / "manifest.jsonl").write_text("".join(rows))
        words, parts = ["--model", model, "--shard", f"0/{count // 100}"], scratch / f"parts{count}"
        print(f"One shard of {count:,}:", measured("transcribe", manifest, *words, "--output", parts), flush=True)
    (first,) = (scratch / "parts100").iterdir()
    header, *rows = map(json.loads, (first / "clips.jsonl").read_text().splitlines())
    pack = "".join(path.read_text() for path in first.glob("results-*"))
    for count in (100_000, 1_000_000):
        for number in range(total := count // 10_000):
            (folder := scratch / f"merge{count}/shard-{number:05}-of-{total:05}").mkdir(parents=True)
            (folder / "results-0.jsonl").write_text(pack)
            own = header | {"span": [number, number + 1, total]}
            (folder / "job.json").write_text(json.dumps({key: own[key] for key in own if key != "speed"}))
            names = (f"{number}-{index}" for index in range(10_000))
            more = (
                rows[index % 100] | {"id": name, "audio": f"{name}.mp3", "pack": f"{folder.name}/results-0.jsonl"}
                for index, name in enumerate(names)
            )
            (folder / "clips.jsonl").write_text("".join(json.dumps(row) + "\n" for row in (own, *more)))
        print(
            f"Merging {count:,}:", measured("merge", folder.parent, "--output", scratch / f"{count}.jsonl"), flush=True
        )


def dask(clips, scratch):
    import distributed

    files, seconds = [clip.audio for clip in clips], {}
    for workers in (1, 2):
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1, "memory_limit": 0}
        with distributed.LocalCluster(n_workers=workers, **options) as cluster:
            flags = {"dask": cluster.scheduler_address, "dtype": "int8"}
            optimum_gaudi.transcribe(MODEL, files[:6], scratch / f"warm{workers}.txt", **flags)
            started = time.perf_counter()
            optimum_gaudi.transcribe(MODEL, files, scratch / f"{workers}.txt", **flags)
            seconds[workers] = time.perf_counter() - started
    are_equal = (scratch / "1.txt").read_text() == (scratch / "2.txt").read_text()
    print(
        f"One worker {seconds[1]:.1f} s, two {seconds[2]:.1f} s: {seconds[1] / seconds[2]:.2f}. Same texts: {are_equal}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["formats", "listing", "dask"])
    parser.add_argument("corpus")
    arguments = parser.parse_args()
    logging.getLogger("optimum_gaudi").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        globals()[arguments.what](Corpus.open(arguments.corpus, ReadOptions()).select(), Path(temporary))
