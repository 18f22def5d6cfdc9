"""Padding a caller's own batches up to a bounded set of shapes, without changing any result."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.batching import LABEL_PADDING
from ..data.buckets import Shape, round_up_to_ladder

_SMALLEST_WIDTH = 16_000
# Room for 25 tokens a second at 16 kHz, so that the audio's width nearly always decides the labels' too.
_SAMPLES_PER_LABEL = 640


class BatchPadder:
    """Widths are 1, 1.5, 2, 3, 4, 6, ... times 16,000 samples, or that of the first batch.

    The exception spares a collator that already pads to one shape from being padded again.
    """

    def __init__(self, rows: int, widen_audio: bool) -> None:
        self.rows, self.widen_audio = rows, widen_audio
        self._first: Shape | None = None

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """`batch`, which is on the host, with filler rows and padding that its mask covers."""
        values, mask, labels = batch["input_values"], batch.get("attention_mask"), batch.get("labels")
        shape = self._shape_for(Shape(len(values), values.shape[1], 0 if labels is None else labels.shape[1]))
        mask = torch.ones_like(values, dtype=torch.bool) if mask is None else mask.bool()
        padded = dict(batch)
        padded["input_values"] = _pad(values, shape.rows, shape.samples, 0)
        padded["attention_mask"] = _pad(mask, shape.rows, shape.samples, 0)
        if labels is not None:
            padded["labels"] = _pad(labels, shape.rows, shape.label_length, LABEL_PADDING)
        return padded

    def _shape_for(self, given: Shape) -> Shape:
        given = given._replace(rows=-(-given.rows // self.rows) * self.rows)
        self._first = first = self._first or given
        samples = round_up_to_ladder(given.samples, _SMALLEST_WIDTH, rungs=2) if self.widen_audio else given.samples
        if given.samples <= first.samples <= samples and given.label_length <= first.label_length:
            return first._replace(rows=given.rows)
        return Shape(given.rows, samples, round_up_to_ladder(given.label_length, samples // _SAMPLES_PER_LABEL + 1, 1))


def cut_logits(logits: Tensor, rows: int, frames: int) -> Tensor:
    """`logits` without what padding added. Cut on the host, where a new shape costs no compilation."""
    return logits.cpu()[:rows, :frames].contiguous().to(logits.device)


def _pad(tensor: Tensor, rows: int, width: int, value: int) -> Tensor:
    return F.pad(tensor, (0, width - tensor.shape[1], 0, rows - len(tensor)), value=value)
