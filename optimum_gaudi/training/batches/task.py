"""What a recipe tells the trainer about its batches."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import Any

from torch import Tensor
from transformers import TrainerCallback

from ...data.batching.loading import SpeechDataset
from ...data.corpora.screening import Finding
from ...errors import UsageError
from ..device import Device


class Task(TrainerCallback):
    """What to keep of each evaluated clip, and how to score it. It is also one of the trainer's callbacks."""

    metric_names: tuple[str, ...] = ()
    """The keys of `score`."""
    scores_each_clip = True
    """Whether `score` can be asked for any part of what was evaluated."""
    label_names: tuple[str, ...] = ("labels",)
    extra_inputs: Mapping[str, Any] = MappingProxyType({})
    fixed_flags: Mapping[str, Any] = MappingProxyType({})
    """What a resumed run may not change."""
    device: Device
    """The trainer's."""

    def read(self, outputs: Any, batch: Mapping[str, Tensor]) -> list[Any]:
        """One small value per row, from the model's outputs other than the loss."""
        return [None] * len(batch["clips"])

    def score(self, dataset: SpeechDataset, results: list[Any]) -> dict[str, float]:
        """Metrics from each clip's value, in the dataset's order."""
        return {}

    def share_of(self, head: Any, batch: Mapping[str, Any]) -> tuple[int, int | None]:
        """What turns the batch's loss into a sum, and what the batch adds to the step's divisor if there is one."""
        terms = head.count_loss_terms(batch)
        return 1 if terms is None else terms, terms

    def observe(self, outputs: Any) -> None:
        """Called with the outputs of each forward pass."""

    def figures(self) -> dict[str, float]:
        """For the log of training."""
        return {}

    def evaluating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def save_extras(self, folder: Path) -> None:
        """Beside the model, in a checkpoint too."""

    def on_left_out(self, findings: Sequence[Finding]) -> None:
        """Told of a stream's clips that are not trained on."""

    def on_bad_clip(self, clip: Any, problem: str) -> None:
        """Told of a clip whose header was fine but whose audio is not. Its row is left empty."""
        raise UsageError(problem)
