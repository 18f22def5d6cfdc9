"""From command to text on one file, beside a minimal stock script, interleaved in one run. Also `--help`.

Usage: python benchmarks/startup.py FILE    (16 kHz, mono)
"""

import statistics
import subprocess
import sys
import time

MODEL = "facebook/wav2vec2-base-960h"
STOCK = """
import sys, soundfile, torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor
processor, model = Wav2Vec2Processor.from_pretrained(sys.argv[1]), Wav2Vec2ForCTC.from_pretrained(sys.argv[1])
with torch.no_grad():
    logits = model(**processor(audio=soundfile.read(sys.argv[2])[0], sampling_rate=16000, return_tensors="pt")).logits
print(processor.decode(logits[0].argmax(-1)))
"""


def main(file: str) -> None:
    commands = {
        "transcribe": ["-m", "optimum_gaudi", "transcribe", file, "--model", MODEL],
        "stock script": ["-c", STOCK, MODEL, file],
        "finetune --help": ["-m", "optimum_gaudi", "finetune", "--help"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(6):
        for name, words in commands.items():
            started = time.perf_counter()
            subprocess.run([sys.executable, *words], check=True, capture_output=True)
            seconds[name].append(time.perf_counter() - started)
    for name, (_, *times) in seconds.items():
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
