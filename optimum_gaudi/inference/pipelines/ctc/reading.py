"""What comes back from the device for each frame: a token and its probability, and for a search the logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .stitching import Frames

_CHOICES = 16


class FrameReader:
    """A request's task is whether it needs the logits."""

    def select(self, outputs: Any, tasks: Sequence[bool]) -> list[Tensor]:
        logits = outputs.logits.float()
        return [outputs.logits.argmax(-1), logits.softmax(-1).amax(-1), *[logits] * any(tasks)]

    def row(self, columns: Sequence[NDArray[Any]], frames: int, task: bool) -> tuple[NDArray[Any], ...]:
        # Copies: a small tensor that is kept would pin the allocator's large blocks around it.
        return (
            columns[0][:frames].astype(np.int32),
            columns[1][:frames].copy(),
            *(x[:frames] for x in columns[2:] if task),
        )


def frames_of(output: tuple[NDArray[Any], ...]) -> Frames:
    """On a host worker, which finds the likeliest tokens among the logits."""
    ids, probabilities, *rest = output
    if not rest:
        return Frames(ids, probabilities)
    scores = rest[0] - rest[0].max(1, keepdims=True)
    count = min(_CHOICES, scores.shape[1])
    some = np.sort(np.argpartition(-scores, count - 1, 1)[:, :count])
    choices = np.take_along_axis(some, np.argsort(-np.take_along_axis(scores, some, 1), 1, "stable"), 1)
    totals = np.log(np.exp(scores).sum(1, keepdims=True))
    return Frames(ids, probabilities, choices.astype(np.int32), np.take_along_axis(scores, choices, 1) - totals)
