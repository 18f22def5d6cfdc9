"""The server under load and with a lone client, beside `Transcriber` on the same clips, in alternating rounds.

Usage: python benchmarks/serving.py CORPUS MODEL [--clips 24] [--rounds 3] [--dtype D] [--language L]
"""

import argparse
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import openai

from optimum_gaudi import Transcriber
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions

CLIENTS = 8


def timed(call: Callable[[Path], object], paths: Sequence[Path], clients: int) -> tuple[float, list[float]]:
    """The seconds of all calls together, and of each."""

    def one(path: Path) -> float:
        started = time.perf_counter()
        call(path)
        return time.perf_counter() - started

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        each = list(pool.map(one, paths) if clients > 1 else map(one, paths))
    return time.perf_counter() - started, each


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    for name in ("corpus", "model", "--dtype", "--language"):
        parser.add_argument(name)
    parser.add_argument("--clips", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    chosen = {name: value for name in ("dtype", "language") if (value := getattr(options, name))}
    clips = Corpus.open(options.corpus, ReadOptions()).select()
    clips = clips[:: max(len(clips) // options.clips, 1)][: options.clips]
    paths, seconds = [Path(clip.audio) for clip in clips], sum(clip.duration for clip in clips)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--{name}={value}" for name, value in (chosen | {"model": options.model, "port": port}).items()]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    with subprocess.Popen([sys.executable, "-m", "optimum_gaudi", "serve", *flags]) as server:
        try:
            direct = Transcriber.from_pretrained(options.model, **chosen)

            def served(path: Path) -> str:
                return client.audio.transcriptions.create(file=path, model="any").text

            while server.poll() is None:
                with suppress(openai.APIConnectionError, openai.InternalServerError):
                    served(paths[0])
                    break
                time.sleep(1)
            contenders = {
                "all in one call": lambda: timed(lambda _: direct(paths), paths[:1], 1),
                f"{CLIENTS} clients": lambda: timed(served, paths, CLIENTS),
                "one call each": lambda: timed(direct, paths, 1),
                "a lone client": lambda: timed(served, paths, 1),
            }
            _, *rounds = ([run() for run in contenders.values()] for _ in range(options.rounds + 1))
        finally:
            server.terminate()

    print(f"{len(paths)} clips, {seconds:.0f} s of audio")
    totals = np.array([[total for total, _ in each] for each in rounds])
    for index, name in enumerate(contenders):
        median, high = np.percentile([each[index][1] for each in rounds], [50, 95])
        print(f"{name}: {seconds / np.median(totals[:, index]):.1f} audio s/s; median {median:.2f} s, 95% {high:.2f} s")
    for name, ratios in (("Loaded speed", totals[:, 0] / totals[:, 1]), ("Lone time", totals[:, 3] / totals[:, 2])):
        print(f"{name} over direct: {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")


if __name__ == "__main__":
    main()
