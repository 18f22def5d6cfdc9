"""The arithmetic and the graphs that a card would be given, beside optimum-habana's recipe. Nothing is timed.

Usage: python benchmarks/gaudi_work.py CORPUS
"""

import sys
from dataclasses import replace

from optimum_gaudi.checkpoints import Checkpoint
from optimum_gaudi.data.audio.waveforms import sample_count
from optimum_gaudi.data.batching.buckets import plan_buckets
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions
from optimum_gaudi.tools.benchmark.work import forward_flops, training_flops


def main(data: str) -> None:
    config, clips = Checkpoint("facebook/wav2vec2-base-960h").config(), Corpus.open(data, ReadOptions()).select()
    lengths = [sample_count(clip, 16_000) for clip in clips if clip.duration <= 20]
    plans = {"padded to 20 s": replace(plan_buckets([320_000] * len(lengths), 4, 1), real_samples=sum(lengths))}
    plans |= {f"{count} buckets": plan_buckets(lengths, 4, count) for count in (8, 16)}
    for name, plan in plans.items():
        rows = [(plan.steps_in(bucket) * bucket.shape.rows, bucket.shape.samples) for bucket in plan.buckets]
        per_second = 16_000 / plan.real_samples / 1e9
        training = per_second * sum(count * training_flops(config, width) for count, width in rows)
        inference = per_second * sum(count * sum(forward_flops(config, width)) for count, width in rows)
        print(f"{name}: {len(plan.shapes)} graphs, {plan.padding:.1%} padding, ", end="")
        print(f"GFLOP per real audio second: {training:.1f} in training, {inference:.1f} in inference")


if __name__ == "__main__":
    main(*sys.argv[1:])
