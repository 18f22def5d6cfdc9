"""A clip's classes."""

from typing import Any, NamedTuple

import torch

from ...execution.runner import Runner
from ...models.frontend import Frontend
from ..batches import BatchedEngine
from .pooling import WINDOW_SECONDS, Mean


class Labels(NamedTuple):
    scores: dict[str, float]
    """The best first."""
    duration: float


class Classifier(BatchedEngine[Labels]):
    default_window_seconds = WINDOW_SECONDS

    def __init__(
        self, runner: Runner, frontend: Frontend, batch_size: int | None, window_seconds: float | None, top_k: int
    ) -> None:
        super().__init__(runner, frontend, batch_size, window_seconds)
        self._config, self._top_k, self.fewest_frames = runner.model.config, top_k, runner.model.fewest_frames()

    def collector(self) -> Mean:
        """The head is linear in the mean of the frames, so the mean of the windows' logits is that of the whole."""
        return Mean(self._labels)

    def _read(self, outputs: Any, frames: list[int]) -> list[Any]:
        return list(outputs.logits.float().cpu().numpy()[: len(frames)])

    def _labels(self, logits: Any, seconds: float) -> Labels:
        logits, config = torch.from_numpy(logits), self._config
        scores = logits.sigmoid() if config.problem_type == "multi_label_classification" else logits.softmax(-1)
        found: dict[str, float] = {}
        for index in logits.argsort(descending=True, stable=True)[: self._top_k].tolist():
            found.setdefault(str(config.id2label[index]), float(scores[index]))
        return Labels(found, seconds)
