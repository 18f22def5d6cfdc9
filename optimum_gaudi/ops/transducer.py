"""The losses of transducers: RNN-T, and TDT, whose every step also says how many frames it lasts.

A lattice has a cell `(t, u)` for each frame and each number of labels written. A blank leads from it to a later frame,
and the next label to `u + 1`. The loss sums over all paths from the first cell to the end.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..backends import backend_of
from .lengths import lengths_to_mask
from .precision import at_least_float32, full_precision

Joint = Callable[[Tensor, Tensor], Tensor]
"""The logits `[B, t, U + 1, V + D]` of frames `[B, t, 1, H]` and predictions `[B, 1, U + 1, H]`."""
REDUCTIONS = ("mean", "mean_volume", "mean_batch", "sum", "none")
_BLOCKS, _DIAGONALS_PER_LAUNCH = 16, 32
# Finite, as the gradient of a sum over nothing but infinities is NaN.
_IMPOSSIBLE = -1e30


def transducer_loss(
    joint: Joint,
    encoded: Tensor,
    predicted: Tensor,
    labels: Tensor,
    frames: Tensor,
    tokens: Tensor,
    *,
    blank: int,
    durations: Sequence[int] = (),
    sigma: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """In fp32, of `encoded` `[B, T, H]` and `predicted` `[B, U + 1, H]` against `labels` `[B, U]` or wider.

    `frames` and `tokens` `[B]` say how many are real. The other labels may be any valid id. Without `durations` it is
    the loss of RNN-T. `sigma` is taken off each token's log probability.

    "mean" divides each row's loss by its tokens first, "mean_volume" the sum by all tokens, and "mean_batch" by the
    rows. A row with no frames is filler, and does not count. One that no path fits has an infinite loss, and no
    gradient.
    """
    if reduction not in REDUCTIONS:
        raise ValueError(f"Unknown reduction {reduction!r}. Choose among {', '.join(REDUCTIONS)}.")
    with full_precision(encoded.device):
        scores = _cell_scores(joint, encoded, predicted, labels, blank, len(durations))
        total = _sum_over_paths(_arcs(scores[..., :2] - sigma, scores[..., 2:], durations, frames), frames, tokens)
        is_real = frames > 0
        losses = torch.where(is_real, torch.where(total > _IMPOSSIBLE / 2, -total, torch.inf), 0.0)
        rows, counts = is_real.to(losses.dtype), tokens.clamp(min=1).to(losses.dtype)
        if reduction in ("sum", "none"):
            return losses.sum() if reduction == "sum" else losses
        terms = rows * counts if reduction == "mean_volume" else rows
        return (losses / counts if reduction == "mean" else losses).sum() / terms.sum().clamp(min=1)


def _cell_scores(joint: Joint, encoded: Tensor, predicted: Tensor, labels: Tensor, blank: int, extra: int) -> Tensor:
    """`[B, T, U + 1, 2 + D]`: the log probabilities of the blank, of the next label and of each duration.

    The logits exist for a sixteenth of the frames at a time, and are made again in the backward pass.
    """
    following = F.pad(labels, (0, 1))[:, : predicted.shape[1]]
    wanted = torch.stack([torch.full_like(following, blank), following], -1).long()[:, None]

    def of_block(block: Tensor, predictions: Tensor) -> Tensor:
        with full_precision(block.device):
            logits = at_least_float32(joint(block[:, :, None], predictions[:, None]))
            text, lasting = logits.split([logits.shape[-1] - extra, extra], -1) if extra else (logits, None)
            chosen = text.log_softmax(-1).gather(-1, wanted.expand(-1, block.shape[1], -1, -1))
            return chosen if lasting is None else torch.cat([chosen, lasting.log_softmax(-1)], -1)

    blocks = encoded.split(-(-encoded.shape[1] // _BLOCKS), 1)
    if not torch.is_grad_enabled():
        return torch.cat([of_block(block, predicted) for block in blocks], 1)
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    return torch.cat([checkpoint(of_block, block, predicted, **options) for block in blocks], 1)


def _arcs(tokens: Tensor, lasting: Tensor, durations: Sequence[int], frames: Tensor) -> Tensor:
    """`[N, B, J, 2, U + 1]`: the score of the blank and of the label that reach each cell from `j + 1` diagonals back.

    Diagonal `n` holds the cells `(n - u, u)`. Only a blank may end a row.
    """
    rows, length, width, _ = tokens.shape
    lasts = lasting.unbind(-1) if durations else ()
    blank, label = tokens.unbind(-1)
    blanks = {count: blank + each for count, each in zip(durations, lasts, strict=True)} if durations else {1: blank}
    written = {count: label + each for count, each in zip(durations, lasts, strict=True)} if durations else {0: label}
    nothing = tokens.new_full((rows, length + 1, width), _IMPOSSIBLE)
    is_inside = lengths_to_mask(frames, length + 1)[:, :, None]

    def arriving(scores: Tensor | None, later: int, further: int) -> Tensor:
        if scores is None:
            return nothing
        return F.pad(scores, (further, 0, later, 1), value=_IMPOSSIBLE)[:, : length + 1, :width]

    arcs = [
        arc
        for back in range(1, max(*blanks, max(written) + 1) + 1)
        for arc in (
            arriving(blanks.get(back), back, 0),
            torch.where(is_inside, arriving(written.get(back - 1), back - 1, 1), _IMPOSSIBLE),
        )
    ]
    # Read in rows that are one shorter, each `u` begins one diagonal later than the one before.
    padded = F.pad(torch.stack(arcs, 1).transpose(2, 3), (0, width), value=_IMPOSSIBLE)
    skewed = padded.flatten(2)[:, :, : width * (length + width)].unflatten(2, (width, -1))
    return skewed.permute(3, 0, 1, 2).unflatten(2, (-1, 2))


def _sum_over_paths(arcs: Tensor, frames: Tensor, tokens: Tensor) -> Tensor:
    """`[B]`. One diagonal at a time, as no cell depends on another of its own."""
    count, rows, reach, _, width = arcs.shape
    columns = torch.arange(width, dtype=torch.int32, device=arcs.device)
    diagonals = [torch.where(columns == 0, 0.0, arcs.new_full((rows, width), _IMPOSSIBLE))]
    recent = arcs.new_full((rows, reach, 2, width), _IMPOSSIBLE)
    for number, scores in enumerate(arcs.unbind()[1:], 1):
        both = torch.stack([diagonals[-1], F.pad(diagonals[-1], (1, 0))[:, :-1]], 1)
        recent = torch.cat([both[:, None], recent[:, :-1]], 1)
        diagonals.append((recent + scores).flatten(1, 2).logsumexp(1))
        if number % _DIAGONALS_PER_LAUNCH == 0:
            diagonals[-1] = cut_graph(diagonals[-1])
    numbers = torch.arange(count, dtype=torch.int32, device=arcs.device)
    is_end = (numbers[:, None] == frames + tokens)[:, :, None] & (columns == tokens[:, None])
    return torch.where(is_end, torch.stack(diagonals), 0.0).sum((0, 2))


def cut_graph(tensor: Tensor) -> Tensor:
    """Ends a lazy card's graph here, in both passes. Its compiler can fail on a long unrolled loop."""
    return _Cut.apply(tensor) if not torch.compiler.is_compiling() and backend_of(tensor).lazy else tensor


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        backend_of(tensor).mark_step()
        return tensor.clone()

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        backend_of(gradient).mark_step()
        return gradient
