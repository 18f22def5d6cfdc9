"""Live sessions at a speaker's pace: the delays of one, and of so many at once, with and without deltas.

Usage: python benchmarks/live.py CORPUS MODEL [--sessions 4 8 12] [--seconds 40] [--dtype D]
"""

import argparse
import asyncio
import base64
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import soxr
from websockets.asyncio.client import connect

from optimum_gaudi import Transcriber
from optimum_gaudi.data.audio.waveforms import load
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions

RATE, FRAME, PREFIX, SILENCE = 24_000, 1200, 0.3, 0.5


@contextmanager
def server(flags: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "optimum_gaudi", "serve", f"--port={port}", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr and any("Ready at" in line for line in process.stderr)
            yield f"ws://127.0.0.1:{port}/v1/realtime"
        finally:
            process.terminate()


async def talk(url: str, audio: Any) -> list[dict[str, Any]]:
    """For each turn: where it starts and ends, and when its deltas and its text came, all in the audio's seconds."""
    turns: dict[str, dict[str, Any]] = {}
    async with connect(url, proxy=None, ping_timeout=None) as connection:
        content, started = (audio.clip(-1, 1) * 32767).astype("<i2"), time.perf_counter()

        async def speak() -> None:
            for first in range(0, len(content), FRAME):
                await asyncio.sleep(started + (first + FRAME) / RATE - time.perf_counter())
                frame = base64.b64encode(content[first : first + FRAME].tobytes()).decode()
                await connection.send(json.dumps({"type": "input_audio_buffer.append", "audio": frame}))
            await connection.send(json.dumps({"type": "input_audio_buffer.clear"}))

        speaking, has_ended = asyncio.ensure_future(speak()), False
        while not (has_ended and all("text" in turn for turn in turns.values() if "end" in turn)):
            event, now = json.loads(await connection.recv()), time.perf_counter() - started
            kind, turn = event["type"].rpartition(".")[2], turns.setdefault(event.get("item_id"), {"deltas": []})
            turn |= {edge: event[f"audio_{edge}_ms"] / 1000 for edge in ("start", "end") if f"audio_{edge}_ms" in event}
            turn |= {"text": now} if kind == "completed" else {}
            turn["deltas"] += [now] * (kind == "delta")
            has_ended |= kind == "cleared"
        await speaking
    return [turn for turn in turns.values() if "text" in turn]


async def crowd(url: str, recordings: list[Any]) -> list[dict[str, Any]]:
    return [turn for turns in await asyncio.gather(*(talk(url, each) for each in recordings)) for turn in turns]


def longest_wait(turn: dict[str, Any]) -> float:
    first, last = turn["start"] + PREFIX, turn["end"] - SILENCE
    return float(np.diff(np.clip([first, *turn["deltas"], last], first, last)).max())


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    for name in ("corpus", "model"):
        parser.add_argument(name)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--sessions", type=int, nargs="+", default=[4, 8, 12])
    parser.add_argument("--seconds", type=int, default=40)
    options = parser.parse_args()
    clips = [np.pad(load(clip, RATE), (0, RATE)) for clip in Corpus.open(options.corpus, ReadOptions()).select()]

    def recording(seed: int) -> Any:
        order = np.random.default_rng(seed).permutation(len(clips))
        return np.concatenate([clips[index] for index in order])[: options.seconds * RATE]

    flags = [f"--model={options.model}", f"--dtype={options.dtype}"]
    for deltas in (True, False):
        with server(flags + ["--delta_seconds=0"] * (not deltas)) as url:
            if deltas:
                turns, direct = asyncio.run(talk(url, audio := recording(0))), list[float]()
                transcriber = Transcriber.from_pretrained(options.model, dtype=options.dtype)
                for turn in [turns[0], *turns]:
                    own = soxr.resample(audio[round(turn["start"] * RATE) : round(turn["end"] * RATE)], RATE, 16_000)
                    started, _ = time.perf_counter(), transcriber(own)
                    direct.append(time.perf_counter() - started)
                firsts = [turn["deltas"][0] - turn["start"] - PREFIX for turn in turns if turn["deltas"]]
                waits = np.array([turn["text"] - turn["end"] for turn in turns])
                print(f"{len(turns)} turns: first delta after {np.median(firsts):.2f} s, at most {max(firsts):.2f}")
                print(f"Speech goes without a delta for at most {max(map(longest_wait, turns)):.2f} s")
                print(f"The text takes {waits.mean():.2f} s, {waits.sum() / sum(direct[1:]):.2f} times a direct call")
            for count in options.sessions:
                turns = asyncio.run(crowd(url, list(map(recording, range(count)))))
                delay = np.percentile([turn["text"] - turn["end"] + SILENCE for turn in turns], 95)
                each = sum(turn["end"] - turn["start"] for turn in turns) / sum(len(turn["deltas"]) for turn in turns)
                print(f"{count} sessions, {deltas=}: 95% within {delay:.2f} s; a delta per {each:.1f} s")
                if delay > 3:
                    break


if __name__ == "__main__":
    main()
