"""Negatives, the contrastive loss and the codebook's perplexity."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .precision import at_least_float32, full_precision

_EXCLUDED = -1e9


def sample_negative_indices(
    features_shape: tuple[int, int],
    num_negatives: int,
    mask_time_indices: Tensor | None = None,
    *,
    device: torch.device | str | None = None,
) -> Tensor:
    """Int32 `[B, T, num_negatives]`, distributed and counted as by transformers' `_sample_negative_indices`.

    A masked frame's negatives are uniform over the other masked frames of its row, and index the flattened
    batch. Unmasked frames point at their row's first frame, and a row's only masked frame at itself.
    The result lies on `device`, by default that of the mask.
    """
    rows, frames = features_shape
    if num_negatives < 1:
        raise ValueError(f"`num_negatives` must be at least 1, but it is {num_negatives}.")
    if mask_time_indices is None:
        mask = torch.ones(rows, frames, dtype=torch.bool, device=device)
    else:
        mask = torch.as_tensor(mask_time_indices, device=device).bool()
    if tuple(mask.shape) != (rows, frames):
        raise ValueError(
            f"`mask_time_indices` has shape {tuple(mask.shape)}, but `features_shape` is {(rows, frames)}."
        )
    starts = torch.arange(0, rows * frames, frames, dtype=torch.int32, device=mask.device)
    return sample_negatives_in_rows(mask, num_negatives) + starts[:, None, None]


def sample_negatives_in_rows(mask: Tensor, count: int) -> Tensor:
    """As `sample_negative_indices`, but counted from each row's start."""
    (rows, frames), device = mask.shape, mask.device
    with full_precision(device):
        ranks = mask.int().cumsum(-1, dtype=torch.int32) - 1
        others = ranks[:, -1:, None].clamp(min=0)
        # Each row's masked frames, moved to the front. The rest are sent to a spare last column.
        positions = torch.arange(frames, dtype=torch.int32, device=device).repeat(rows, 1)
        listed = torch.zeros(rows, frames + 1, dtype=torch.int32, device=device)
        listed.scatter_(1, torch.where(mask, ranks, frames).long(), positions)

        noise = torch.rand(rows, frames, count, dtype=torch.float32, device=device)
        drawn = torch.minimum((noise * others.float()).int(), (others - 1).clamp(min=0))
        drawn = torch.minimum(drawn + (drawn >= ranks[:, :, None]).int(), others)  # Steps over the frame itself.
        return torch.where(mask[:, :, None], listed.gather(1, drawn.flatten(1).long()).reshape(drawn.shape), 0)


def contrastive_loss(
    predicted: Tensor, targets: Tensor, codes: Tensor, negatives: Tensor, mask: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """The loss summed over masked frames, and how many of them were right.

    `negatives` `[B, T, K]` pick from each row's similarity matrix, so no `[K, B, T, D]` tensor is formed.
    One with its frame's own `codes` `[B, T, G]` is no negative. One outside its row makes the loss NaN.
    """
    predicted, targets = (F.normalize(at_least_float32(each), dim=-1, eps=1e-8) for each in (predicted, targets))
    predicted = predicted / temperature
    inside = (negatives >= 0) & (negatives < mask.shape[1])
    index = torch.where(inside, negatives, 0).long()
    is_target = inside
    for group in codes.int().unbind(-1):
        is_target = is_target & (group.gather(1, index.flatten(1)).reshape(index.shape) == group[:, :, None])

    positive = (predicted * targets).sum(-1)
    rivals = torch.where(is_target, _EXCLUDED, torch.bmm(predicted, targets.transpose(1, 2)).gather(2, index))
    losses = -torch.cat([positive[:, :, None], rivals], dim=-1).log_softmax(-1)[:, :, 0]
    best = rivals.detach().amax(-1)
    correct = mask & (positive > best) & (best > _EXCLUDED)
    return torch.where(mask, torch.where(inside.all(-1), losses, torch.nan), 0.0).sum(), correct.float().sum()


def perplexity(probabilities: Tensor, mask: Tensor | None) -> Tensor:
    """How many codes are in effective use, summed over the groups of `probabilities` `[B, T, G, V]`."""
    if mask is None:
        shares = probabilities.mean((0, 1))
    else:
        weights = mask.reshape(1, -1).to(probabilities.dtype)
        totals = (weights @ probabilities.flatten(2).flatten(0, 1)).reshape(probabilities.shape[2:])
        shares = totals / weights.sum().clamp(min=1)
    return (-(shares * shares.clamp(min=1e-30).log()).sum(-1)).exp().sum()
