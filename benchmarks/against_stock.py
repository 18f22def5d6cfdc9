"""Any CTC checkpoint in each dtype, beside stock transformers at each batch size, in alternating rounds.

Usage: python benchmarks/against_stock.py CORPUS MODEL [--clips 8] [--rounds 3] [--dtypes float32 int8]
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCTC, AutoProcessor

from optimum_gaudi import Transcriber
from optimum_gaudi.data.audio.waveforms import load
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions


@torch.no_grad()
def stock_texts(model: Any, processor: Any, size: int, audio: Sequence[Any]) -> list[str]:
    """`audio` is sorted by length, which leaves stock the least padding."""
    texts = []
    for first in range(0, len(audio), size):
        batch = audio[first : first + size]
        inputs = processor.feature_extractor(batch, sampling_rate=16_000, padding=True, return_tensors="pt")
        texts += processor.batch_decode(model(**inputs).logits.argmax(-1))
    return texts


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("model")
    parser.add_argument("--clips", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int8"])
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=[1, 2, 4])
    options = parser.parse_args()
    clips = Corpus.open(options.corpus, ReadOptions()).select()
    clips = clips[:: max(len(clips) // options.clips, 1)][: options.clips]
    audio = sorted((load(clip, 16_000) for clip in clips), key=len)

    stock = AutoModelForCTC.from_pretrained(options.model, torch_dtype=torch.float32).eval()
    processor = AutoProcessor.from_pretrained(options.model)
    contenders: dict[str, Any] = {
        f"stock, batches of {size}": partial(stock_texts, stock, processor, size) for size in options.batch_sizes
    }
    for dtype in options.dtypes:
        contenders[dtype] = Transcriber.from_pretrained(options.model, device="cpu", dtype=dtype, workers=0)
    for transcribe in contenders.values():
        transcribe(audio[:1])
    times = np.array(
        [[seconds_of(partial(each, audio)) for each in contenders.values()] for _ in range(options.rounds)]
    )

    seconds, best = sum(map(len, audio)) / 16_000, np.median(times, 0)[: len(options.batch_sizes)].argmin()
    print(f"{len(audio)} clips, {seconds:.0f} s of audio")
    for name, own in zip(contenders, times.T, strict=True):
        ratios = times[:, best] / own
        print(
            f"{name}: {seconds / np.median(own):.1f} audio s/s, {np.median(ratios):.2f} times stock's best "
            f"({ratios.min():.2f} to {ratios.max():.2f})"
        )


if __name__ == "__main__":
    main()
