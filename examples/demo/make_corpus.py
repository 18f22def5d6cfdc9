"""Synthesise the demo corpus with espeak-ng: `python examples/demo/make_corpus.py NEW_FOLDER`."""

import argparse
import csv
import io
import random
import shutil
import subprocess
from itertools import product
from pathlib import Path

import soundfile
import soxr

RATE = 16_000
CLIPS = {"train": 200, "test": 40}
VOICES = ["en-us+m3", "en-us+f2", "en-gb+m1", "en-gb+f4", "en-gb-scotland+m2", "en-029+f3"]

ROOMS = ["kitchen", "garage", "hallway", "bedroom", "cellar", "office"]
NUMBERS = ["two", "three", "five", "seven", "nine", "twelve", "fifteen", "twenty", "forty"]
PATTERNS = [
    (["switch on", "switch off", "dim", "check"], ["the"], ROOMS, ["lights", "heater", "fan"]),
    (["open", "close", "lock"], ["the"], ROOMS, ["door", "window", "blinds"]),
    (["wake me in", "remind me in", "call back in"], NUMBERS, ["minutes", "hours"]),
    (["order", "add", "count"], NUMBERS, ["lemons", "candles", "towels", "batteries"]),
]


def speak(text: str, voice: str, speed: int, pitch: int, path: Path) -> None:
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", str(speed), "-p", str(pitch), text]
    samples, rate = soundfile.read(io.BytesIO(subprocess.run(command, check=True, capture_output=True).stdout))
    soundfile.write(path, 0.8 * soxr.resample(samples, rate, RATE), RATE, format="OGG", subtype="OPUS")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if shutil.which("espeak-ng") is None:
        parser.error("espeak-ng is not on the PATH. Install it first.")
    if (folder / "metadata.csv").exists():
        parser.error(f"{folder} already holds a corpus. Choose another folder.")

    draw = random.Random(0)
    splits = [split for split, count in CLIPS.items() for _ in range(count)]
    # Without replacement, so that no test sentence is trained on.
    texts = draw.sample([" ".join(words) for pattern in PATTERNS for words in product(*pattern)], len(splits))
    (folder / "clips").mkdir(parents=True, exist_ok=True)
    with (folder / "metadata.csv").open("w", newline="") as file:
        manifest = csv.writer(file, lineterminator="\n")
        manifest.writerow(["file_name", "text", "split", "voice"])
        for index, (text, split) in enumerate(zip(texts, splits, strict=True)):
            name, voice = f"clips/synthetic-{index:03}.opus", draw.choice(VOICES)
            speak(text, voice, draw.randint(150, 195), draw.randint(30, 70), folder / name)
            manifest.writerow([name, text, split, voice])


if __name__ == "__main__":
    main()
