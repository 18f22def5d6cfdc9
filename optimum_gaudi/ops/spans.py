"""SpecAugment span masks, sampled on the device."""

import torch
from torch import Tensor

from .lengths import full_lengths, lengths_to_mask, mask_to_lengths
from .precision import full_precision


def compute_mask_indices(
    shape: tuple[int, int],
    mask_prob: float,
    mask_length: int,
    attention_mask: Tensor | None = None,
    min_masks: int = 0,
    *,
    device: torch.device | str | None = None,
) -> Tensor:
    """A boolean span mask of `shape`, distributed as transformers' `_compute_mask_indices`.

    The result lies on `device`, by default that of `attention_mask`. Padding is never masked; stock
    marks the last position of a row that gets no span.
    """
    rows, size = shape
    if mask_length > size:
        raise ValueError(
            f"`mask_length` ({mask_length}) is larger than `sequence_length` ({size}). Use a shorter span."
        )
    if attention_mask is None:
        lengths = full_lengths(rows, size, device)
    elif tuple(attention_mask.shape) != (rows, size):
        raise ValueError(
            f"`attention_mask` has shape {tuple(attention_mask.shape)}, but `shape` is {(rows, size)}. "
            "Pass a mask over frames, not over audio samples."
        )
    else:
        lengths = mask_to_lengths(attention_mask).to(device)
    return sample_span_mask(lengths, size, mask_prob, mask_length, min_masks, fit_each_row=False)


def sample_span_mask(
    lengths: Tensor, size: int, probability: float, span: int, min_spans: int, *, fit_each_row: bool
) -> Tensor:
    """Boolean `[B, size]` with random spans inside each row's `lengths`. A row shorter than a span gets none.

    Stock limits the spans to as many as fit side by side in the padded width. With `fit_each_row` the
    limit is the row's own length, as for that clip alone.
    """
    if span < 1:
        raise ValueError(f"`mask_length` must be at least 1, but it is {span}.")
    rows, device = lengths.shape[0], lengths.device
    most_spans = min(max(int(probability * size / span) + 1, min_spans), size // span)
    if most_spans == 0:
        return torch.zeros(rows, size, dtype=torch.bool, device=device)

    with full_precision(device):
        # Stochastic rounding, with one draw for the whole batch as in stock.
        expected = lengths.float() * (probability / span)
        counts = (expected + torch.rand((), dtype=torch.float32, device=device)).int().clamp(min=min_spans)
        possible_starts = (lengths - (span - 1)).clamp(min=0)
        counts = torch.minimum(counts, lengths // span if fit_each_row else possible_starts)

        # The positions of the k largest of uniform noise are k starts drawn without replacement.
        noise = torch.rand(rows, size, dtype=torch.float32, device=device)
        starts = torch.where(lengths_to_mask(possible_starts, size), noise, -1.0).topk(most_spans).indices.int()

    starts = torch.where(lengths_to_mask(counts, most_spans), starts, size)
    offsets = torch.arange(size, dtype=torch.int32, device=device) - starts[:, :, None]
    return ((offsets >= 0) & (offsets < span)).any(1)
