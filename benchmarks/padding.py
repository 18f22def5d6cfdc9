"""Real audio seconds per second, beside stock transformers, interleaved in one run on the CPU.

Usage: python benchmarks/padding.py CORPUS [--dtype bfloat16|float32]

Training compares 8 buckets with every clip padded to 20 s, as optimum-habana does. A step's cost depends on its
shape alone, so each bucket is timed on one batch, after a first step at that shape, and weighted by its steps per
epoch. Transcription is timed from file to text on an even sample of the corpus, against one clip at a time.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCTC, AutoProcessor

from optimum_gaudi import Transcriber, adapt_model
from optimum_gaudi.data.audio import load
from optimum_gaudi.data.batching import Slot, SpeechDataset
from optimum_gaudi.data.buckets import Shape, plan_buckets
from optimum_gaudi.data.corpus import Corpus, ReadOptions
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.data.vocabulary import LabelEncoder

MODEL = "facebook/wav2vec2-base-960h"
RATE, MAX_SECONDS, ROWS, BUCKETS = 16_000, 20, 4, 8
# The defaults of `optimum-gaudi finetune`: SpecAugment on time, and no dropout.
RECIPE = dict.fromkeys(
    ["attention_dropout", "activation_dropout", "feat_proj_dropout", "hidden_dropout", "final_dropout", "layerdrop"],
    0.0,
) | {"ctc_loss_reduction": "mean"}


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def training_step(model: Any, dtype: torch.dtype) -> Callable[[dict[str, Any]], None]:
    model.train().freeze_feature_encoder()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6, fused=True)

    def step(batch: dict[str, Any]) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compare_training(clips: list[Utterance], processor: Any, dtype: torch.dtype) -> None:
    encode = LabelEncoder(processor.tokenizer).encode
    dataset = SpeechDataset(clips, RATE, True, [encode(clip.text) for clip in clips])
    plan = plan_buckets(dataset.lengths, ROWS, BUCKETS, label_lengths=dataset.label_lengths())
    stock = training_step(AutoModelForCTC.from_pretrained(MODEL, **RECIPE), dtype)
    ours = training_step(adapt_model(AutoModelForCTC.from_pretrained(MODEL, **RECIPE)), dtype)

    def batch(members: Any, shape: Shape, names: tuple[str, ...]) -> dict[str, Any]:
        tensors = dataset.collate([dataset[Slot(int(clip), shape)] for clip in members[:ROWS]])
        return {name: tensors[name] for name in names}

    our_epoch, stock_steps = 0.0, []
    for index, bucket in enumerate(plan.buckets):
        step = partial(ours, batch(bucket.members, bucket.shape, ("input_values", "attention_mask", "labels")))
        step()
        our_epoch += plan.steps_in(bucket) * seconds(step)
        if index % 2 == 0:  # No mask, as base checkpoints' processors give none; that is stock's faster path.
            padded = batch(bucket.members, Shape(ROWS, MAX_SECONDS * RATE, 500), ("input_values", "labels"))
            stock_steps.append(seconds(partial(stock, padded)))
    stock_epoch = plan.steps * statistics.median(stock_steps[1:])
    audio = plan.real_samples / RATE
    print(f"padding: {plan.padding:.1%} in buckets, {1 - audio / (plan.steps * ROWS * MAX_SECONDS):.1%} at 20 s")
    print(f"training: ours {audio / our_epoch:.2f}, stock {audio / stock_epoch:.2f}: x{stock_epoch / our_epoch:.2f}")


def compare_transcription(clips: list[Utterance], processor: Any, dtype: torch.dtype, rounds: int = 4) -> None:
    transcriber = Transcriber.from_pretrained(MODEL, device="cpu", dtype=dtype)
    model = AutoModelForCTC.from_pretrained(MODEL).to(dtype)

    @torch.inference_mode()
    def stock(group: list[Utterance]) -> None:
        for clip in group:
            values = processor(audio=load(clip, RATE), sampling_rate=RATE, return_tensors="pt").input_values
            processor.decode(model(values.to(dtype)).logits[0].argmax(-1))

    def ours(group: list[Utterance]) -> None:
        transcriber([clip.audio for clip in group])

    stock(clips[:1])
    ours(clips[:1])
    totals = {ours: 0.0, stock: 0.0}
    for turn in range(rounds):
        for contender in (ours, stock) if turn % 2 else (stock, ours):
            totals[contender] += seconds(partial(contender, clips[turn::rounds]))
    audio = sum(clip.duration for clip in clips)
    speeds = f"ours {audio / totals[ours]:.2f}, stock {audio / totals[stock]:.2f}"
    print(f"transcription: {speeds}: x{totals[stock] / totals[ours]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--only", choices=["training", "transcription"])
    options = parser.parse_args()
    clips = [clip for clip in Corpus.open(options.corpus, ReadOptions()).select() if clip.duration <= MAX_SECONDS]
    processor, dtype = AutoProcessor.from_pretrained(MODEL), getattr(torch, options.dtype)
    if options.only != "training":
        compare_transcription(clips[:: max(len(clips) // 48, 1)], processor, dtype)
    if options.only != "transcription":
        compare_training(clips, processor, dtype)


if __name__ == "__main__":
    main()
