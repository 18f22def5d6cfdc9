"""Batches for Whisper: log-mel features of a fixed window, and labels in a few lengths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .buckets import BucketPlan, Shape, plan_buckets
from .loading import Row, SpeechDataset


@dataclass(frozen=True, kw_only=True)
class MelDataset(SpeechDataset):
    extractor: Any

    def plan(self, rows: int | None, max_buckets: int, replicas: int, max_samples: int | None) -> BucketPlan:
        """All audio fills one window, so the buckets are those of the labels."""
        window = self.extractor.n_samples
        rows = rows or max((max_samples or 0) // window, 1)
        plan = plan_buckets(self.label_lengths() or [0] * len(self), rows, max_buckets, replicas=replicas)
        buckets = tuple(replace(bucket, shape=Shape(rows, window, bucket.shape.samples)) for bucket in plan.buckets)
        return BucketPlan(buckets, sum(self.lengths), replicas)

    def collate(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Features are computed here, on the host: the card has no complex numbers."""
        batch = super().collate(rows)
        samples, mask = batch.pop("input_values").numpy(), batch["attention_mask"]
        features = self.extractor(list(samples), sampling_rate=self.sampling_rate, return_attention_mask=False)
        frames = mask[:, :: self.extractor.hop_length].contiguous()
        return batch | {
            "input_features": torch.from_numpy(np.stack(features["input_features"])),
            "attention_mask": frames,
        }
