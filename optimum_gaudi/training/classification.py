"""Evaluating a classifier during training."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..data.batching.loading import SpeechDataset
from .batches.planned import BucketedTrainer


class ClassifierTrainer(BucketedTrainer):
    metric_names = ("accuracy",)

    def _read(self, outputs: Any, batch: Mapping[str, Tensor]) -> list[int]:
        logits = outputs[0] if isinstance(outputs, tuple) else outputs
        return logits.argmax(-1).tolist()

    def _score(self, dataset: SpeechDataset, results: list[int]) -> dict[str, float]:
        right = sum(labels[0] == result for labels, result in zip(dataset.labels or (), results, strict=True))
        return {"accuracy": right / len(results)}
