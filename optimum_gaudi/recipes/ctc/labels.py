"""Transcripts as CTC labels, and whether they fit their audio."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...data.audio.waveforms import sample_count
from ...data.corpora.screening import Finding
from ...data.utterance import Utterance
from ...models.wav2vec2.geometry import output_lengths


def unalignable(
    clips: Sequence[Utterance], labels: Sequence[Sequence[int]], config: Any, sampling_rate: int
) -> Iterator[Finding]:
    """Each token takes a frame, and two equal neighbours a blank between them."""
    # A header's length may be one sample more than the decoder returns.
    samples = torch.tensor([sample_count(clip, sampling_rate) - 1 for clip in clips], dtype=torch.int64)
    for clip, ids, frames in zip(clips, labels, output_lengths(config, samples).tolist(), strict=True):
        if frames <= 2 * len(ids) and frames < (needed := max(len(ids) + sum(map(operator.eq, ids, ids[1:])), 1)):
            yield Finding(
                clip, "too short for their transcript", f"It has {frames} frames, and its text needs {needed}."
            )
