"""CTC loss on padded labels."""

import torch
from torch import Tensor

from ..backends import KernelOptions, backend_of
from ..backends.torch_ctc import check_label_ids
from .lengths import full_lengths, lengths_to_mask
from .precision import at_least_float32, full_precision


def ctc_loss(
    logits: Tensor,
    labels: Tensor,
    input_lengths: Tensor | None = None,
    *,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """CTC loss, in fp32, of `logits` `[B, T, V]` (or log-probabilities) against padded `labels` `[B, S]`.

    Negative ids and the blank count as label padding. `input_lengths` `[B]` gives each row's real
    frames, by default all. `reduction` is "mean", "sum" or "none", as in `torch.nn.functional.ctc_loss`.

    A row with no frames is filler: it has no loss and does not count in the mean. A row whose labels
    do not fit its frames has an infinite loss, or none with `zero_infinity`, and never a gradient.
    """
    return ctc_loss_with(KernelOptions(), logits, labels, input_lengths, blank, reduction, zero_infinity)


def ctc_loss_with(
    options: KernelOptions,
    logits: Tensor,
    labels: Tensor,
    input_lengths: Tensor | None,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    """`ctc_loss` with a choice of kernel."""
    _check_arguments(logits, labels, blank, reduction)
    rows, frames, vocab_size = logits.shape
    if labels.device != logits.device:
        check_label_ids(labels, vocab_size)
    if input_lengths is None:
        input_lengths = full_lengths(rows, frames, logits.device)
    input_lengths = input_lengths.to(logits.device, torch.int32)
    targets, target_lengths = pack_labels(labels.to(logits.device, torch.int32), blank)

    # Each token takes a frame, and two equal neighbours a blank between them.
    repeats = (targets[:, 1:] == targets[:, :-1]) & lengths_to_mask(target_lengths - 1, targets.shape[1] - 1)
    alignable = target_lengths + repeats.sum(-1, dtype=torch.int32) <= input_lengths
    has_frames, has_tokens = input_lengths > 0, target_lengths > 0
    regular = alignable & has_tokens

    with full_precision(logits.device):
        real_frames = lengths_to_mask(input_lengths, frames)
        log_probs = at_least_float32(torch.where(real_frames[:, :, None], logits, 0.0)).log_softmax(-1)
        # The kernel sees every other row as one frame with one token: its result is finite, so no NaN
        # can leak into the gradient when `where` discards it.
        losses = backend_of(logits).kernels.ctc_loss(
            log_probs.transpose(0, 1),
            targets,
            torch.where(regular, input_lengths, 1),
            torch.where(regular, target_lengths, 1),
            blank,
            options,
        )
        all_blank = -torch.where(real_frames, log_probs[:, :, blank], 0.0).sum(-1)
        losses = torch.where(has_tokens, losses, all_blank)
        losses = torch.where(alignable, losses, 0.0 if zero_infinity else torch.inf)
        losses = torch.where(has_frames, losses, 0.0)

        if reduction == "mean":
            per_token = losses / target_lengths.clamp(min=1).to(losses.dtype)
            return per_token.sum() / has_frames.to(losses.dtype).sum().clamp(min=1)
        return losses.sum() if reduction == "sum" else losses


def pack_labels(labels: Tensor, blank: int) -> tuple[Tensor, Tensor]:
    """Move each row's tokens to the front and fill the rest with a valid id: `[B, S + 1]`, and lengths `[B]`."""
    rows, width = labels.shape
    filler = int(blank == 0)
    is_token = (labels >= 0) & (labels != blank)
    # Padding is sent to a spare last column.
    columns = torch.where(is_token, is_token.int().cumsum(-1, dtype=torch.int32) - 1, width)
    packed = torch.full((rows, width + 1), filler, dtype=torch.int32, device=labels.device)
    packed.scatter_(1, columns.long(), torch.where(is_token, labels, filler))
    return packed, is_token.sum(-1, dtype=torch.int32)


def _check_arguments(logits: Tensor, labels: Tensor, blank: int, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"Unknown CTC reduction {reduction!r}. Choose 'mean', 'sum' or 'none'.")
    if logits.ndim != 3 or labels.ndim != 2 or labels.shape[0] != logits.shape[0]:
        raise ValueError(
            f"CTC needs logits [batch, frames, vocabulary] and labels [batch, tokens] padded with -100, "
            f"but got {tuple(logits.shape)} and {tuple(labels.shape)}."
        )
    if blank is None or not 0 <= blank < logits.shape[-1]:
        raise ValueError(
            f"The CTC blank ({blank}) is not one of the {logits.shape[-1]} classes. "
            "Set `blank`, or the model's pad_token_id, to the tokenizer's pad token."
        )
