"""Greedy decoding beside stock `generate` at several batch sizes, interleaved in one run on the CPU.

Usage: python benchmarks/whisper.py CORPUS [float32|bfloat16]

Both go from files to text on 24 clips sorted by length, with the language given. Host reads and decoder steps are
counted in a separate pass on 8 clips. Each step of stock's has a new shape, which a Gaudi would compile.
"""

import copy
import statistics
import sys
import time
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoProcessor, WhisperForConditionalGeneration

from optimum_gaudi import Transcriber
from optimum_gaudi.data.audio.waveforms import load
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions

MODEL = "openai/whisper-tiny"


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += function.__name__ in ("item", "tolist", "__bool__", "__int__", "__index__", "nonzero")
        return function(*args, **kwargs or {})


def main(data: str, dtype: str = "float32") -> None:
    clips = sorted(Corpus.open(data, ReadOptions()).select(), key=lambda clip: clip.duration)
    clips = [clip for clip in clips if clip.duration <= 30][:: max(len(clips) // 24, 1)][:24]
    processor, model = AutoProcessor.from_pretrained(MODEL), WhisperForConditionalGeneration.from_pretrained(MODEL)
    model, ours = (
        model.to(getattr(torch, dtype)),
        Transcriber.from_pretrained(MODEL, device="cpu", dtype=dtype, language="en"),
    )

    def features(batch: list[Any]) -> torch.Tensor:
        audio = [load(clip, 16_000) for clip in batch]
        return processor(audio=audio, sampling_rate=16_000, return_tensors="pt").input_features.to(model.dtype)

    def stock(rows: int) -> None:
        for first in range(0, len(clips), rows):
            processor.batch_decode(model.generate(features(clips[first : first + rows]), language="en"))

    runs = {"ours": partial(ours, [clip.audio for clip in clips])} | {
        f"stock, {n} rows": partial(stock, n) for n in (4, 8, 24)
    }
    seconds = {name: [] for name in runs}
    for _ in range(4):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    for name, times in seconds.items():
        print(f"{name}: {sum(clip.duration for clip in clips) / statistics.median(times[1:]):.1f} audio s/s")

    batch = features(clips[::3])
    for name, each in (("ours", copy.deepcopy(ours.model)), ("stock", model)):
        steps = []
        each.model.decoder.register_forward_pre_hook(lambda *_, steps=steps: steps.append(None))
        # Without the CPU's own kernels, whose check of the weights is no part of decoding.
        with torch.backends.mkldnn.flags(enabled=False), HostReads() as reads:
            each.generate(batch, language="en")
        print(f"{name}: {len(steps)} decoder steps, {reads.count / len(steps):.2f} host reads per step")


if __name__ == "__main__":
    main(*sys.argv[1:])
