"""The quantiser and the contrastive loss, forward and backward, beside stock's, interleaved in one run.

Usage: python benchmarks/pretraining_loss.py

Both have wav2vec2-base's head, 4 clips of 10 s and 100 negatives. The backbone is replaced by fixed outputs.
Memory is the peak of torch's allocations during the step.
"""

import copy
import statistics
import time
from typing import Any

import torch
from transformers import Wav2Vec2Config, Wav2Vec2ForPreTraining
from transformers.modeling_outputs import Wav2Vec2BaseModelOutput

from optimum_gaudi import adapt_model
from optimum_gaudi.ops import compute_mask_indices, sample_negative_indices

SHAPE, SAMPLES = (4, 499), 160_000


def peak_megabytes(step: Any) -> float:
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 2**20


def main() -> None:
    stock = Wav2Vec2ForPreTraining(Wav2Vec2Config(num_hidden_layers=1)).train()
    models = {"stock": stock, "ours": adapt_model(copy.deepcopy(stock))}
    encoded = Wav2Vec2BaseModelOutput(*(torch.randn(*SHAPE, size, requires_grad=True) for size in (768, 512)))
    mask, audio = compute_mask_indices(SHAPE, 0.65, 10), torch.zeros(SHAPE[0], SAMPLES)
    given = {"mask_time_indices": mask, "sampled_negative_indices": sample_negative_indices(SHAPE, 100, mask)}
    steps, seconds = {}, {name: [] for name in models}
    for name, model in models.items():
        model.wav2vec2.forward = lambda *_, **__: encoded
        steps[name] = lambda model=model: model(audio, **given).loss.backward()
    for _ in range(4):
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - started)
    for name, step in steps.items():
        print(f"{name}: {statistics.median(seconds[name][1:]):.3f} s, {peak_megabytes(step):.0f} MB")


if __name__ == "__main__":
    main()
