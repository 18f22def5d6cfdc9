"""Padding a caller's own batches up to a bounded set of shapes, without changing any result."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...data.batching.buckets import Shape, round_up_to_ladder
from ...data.batching.loading import LABEL_PADDING
from ...models.frontend import Frontend

_SMALLEST_WIDTH, _FEWEST_TOKENS = 16_000, 32
# Room for 25 tokens a second at 16 kHz, so that the audio's width nearly always decides the labels' too.
_SAMPLES_PER_LABEL = 640


class BatchPadder:
    """Widths are 1, 1.5, 2, 3, 4, 6, ... times 16,000 samples, or that of the first batch.

    The exception spares a collator that already pads to one shape from being padded again.
    """

    def __init__(self, rows: int, head: Any) -> None:
        self.rows, self.head, self.frontend = rows, head, head.frontend
        self._first: Shape | None = None

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """`batch`, which is on the host, with filler rows and padding that its mask covers."""
        values, mask, labels = batch[self.frontend.input_name], batch.get("attention_mask"), batch.get("labels")
        tokens = labels.shape[1] if labels is not None and self.head.labels_per == "token" else 0
        shape = self._shape_for(Shape(len(values), values.shape[1], tokens))
        mask = values.new_ones(values.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
        padded = dict(batch)
        padded[self.frontend.input_name] = _pad(values, shape.rows, shape.samples, 0)
        padded["attention_mask"] = _pad(mask, shape.rows, shape.samples, 0)
        if labels is not None and self.head.labels_per == "token":
            padded["labels"] = _pad(labels, shape.rows, shape.label_length, LABEL_PADDING)
        elif labels is not None and self.head.labels_per == "frame":
            padded["labels"] = _pad(labels, shape.rows, _frames(self.frontend, shape.samples), 0)
        elif labels is not None:
            padded["labels"] = F.pad(labels.flatten(), (0, shape.rows - len(labels)), value=LABEL_PADDING)
        return padded

    def _shape_for(self, given: Shape) -> Shape:
        given = given._replace(rows=-(-given.rows // self.rows) * self.rows)
        self._first = first = self._first or given
        samples, unit = given.samples, self.frontend.samples_per_position  # Here a shape counts positions.
        if self.head.exact_padding:
            samples = round_up_to_ladder(samples, _SMALLEST_WIDTH // unit, rungs=2)
        if given.samples <= first.samples <= samples and given.label_length <= first.label_length:
            return first._replace(rows=given.rows)
        tokens = round_up_to_ladder(given.label_length, samples * unit // _SAMPLES_PER_LABEL + 1, 1)
        return Shape(given.rows, samples, tokens)


def mask_of_trailing_zeros(values: Tensor) -> Tensor | None:
    """`[B, positions]`, which is 0 after a row's last value that is not. None if no row ends in padding."""
    is_set = (values != 0).reshape(*values.shape[:2], -1).any(-1)
    mask = (is_set.flip(1).cumsum(1).flip(1) > 0) | ~is_set.any(1, keepdim=True)
    return None if mask.all() else mask.long()


def pad_tokens(batch: Mapping[str, Any], rows: int, head: Any) -> dict[str, Any]:
    """`batch` with `rows` rows, and with 32, 48, 64, 96, ... tokens. Causality hides what is added at the end."""
    count, config = len(batch[head.frontend.input_name]), head.config
    rows = -(-count // rows) * rows
    # Filler repeats the first clip, so that generation does not wait for it.
    order = torch.tensor([*range(count), *[0] * (rows - count)])
    padded = {
        name: value[order] if isinstance(value, Tensor) and value.ndim else value for name, value in batch.items()
    }
    fills = {"labels": LABEL_PADDING, "decoder_input_ids": config.pad_token_id, "decoder_position_ids": 0}
    for name, value in (fills | {"decoder_attention_mask": 0}).items():
        if (tokens := batch.get(name)) is not None and tokens.ndim == 2:
            width = min(round_up_to_ladder(tokens.shape[1], _FEWEST_TOKENS, rungs=2), config.max_target_positions)
            padded[name] = _pad(tokens if name == "labels" else padded[name], rows, width, value)
    return padded


def cut_outputs(outputs: Any, frontend: Frontend, inputs: Mapping[str, Any]) -> Any:
    """`outputs` without what padding added to `inputs`. Cut on the host, where a new shape costs no compilation."""
    (rows, width), has_frames = inputs[frontend.input_name].shape[:2], not frontend.has_fixed_window
    tokens = (inputs[name].shape[1] for name in ("decoder_input_ids", "labels") if name in inputs)
    length = _frames(frontend, width) if has_frames else next(tokens, None)

    def cut(tensor: Tensor) -> Tensor:
        if tensor.ndim < 2:
            return tensor
        grew = tensor.ndim == 3 and (has_frames or tensor is tree_leaves(outputs)[0])
        return tensor.cpu()[:rows, : length if grew else None].contiguous().to(tensor.device)

    return tree_map_only(Tensor, cut, outputs)


def _frames(frontend: Frontend, positions: int) -> int:
    return max(int(frontend.frames(torch.tensor(positions))), 1)


def _pad(tensor: Tensor, rows: int, width: int, value: int) -> Tensor:
    padded = tensor.new_full((rows, width, *tensor.shape[2:]), value)
    padded[: len(tensor), : tensor.shape[1]] = tensor
    return padded
