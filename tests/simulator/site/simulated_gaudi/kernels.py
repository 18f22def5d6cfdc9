"""The fused kernels as operators, so that graphs record them and the compiler keeps them whole.

Rules about values are checked here, where a replay meets them too.
"""

import torch
from torch import Tensor

from .card import DocumentedError, card
from .settings import GENERATION

_kernel = {"mutates_args": (), "device_types": "cpu"}


def _enter(kernel):
    if GENERATION == "GAUDI":
        raise DocumentedError(f"{kernel} does not run on first-generation Gaudi")
    card.events[kernel] += 1


@torch.library.custom_op("hpu::sdpa", **_kernel, tags=(torch.Tag.nondeterministic_seeded,))
def sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float, variant: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the probabilities, and their dropout factors."""
    _enter("FusedSDPA")
    card.events[f"FusedSDPA {variant}"] += 1
    scores = q.float() @ k.float().mT * scale
    if mask is not None:
        if mask.is_floating_point() and (mask < -2e9).any():
            card.unverified("FusedSDPA is tested with -1e9 in masks, never -inf or the least of the dtype")
        if not (mask if mask.dtype == torch.bool else mask > -1e4).any(-1).all():
            card.unverified("FusedSDPA is untested on a fully masked row")
        scores = scores.masked_fill(~mask, -1e9) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -1e9)
    probabilities = scores.softmax(-1)
    if "fast" in variant:
        probabilities = probabilities.bfloat16().float()
    kept = (torch.rand_like(scores) >= dropout) / (1 - dropout) if dropout else torch.ones_like(scores)
    return (probabilities * kept @ v.float()).to(q.dtype), probabilities, kept


@sdpa.register_fake
def _(q, k, v, mask, dropout, causal, scale, variant):
    scores = q.new_empty(*q.shape[:-1], k.shape[-2], dtype=torch.float32)
    return q.new_empty(*q.shape[:-1], v.shape[-1]), scores, torch.empty_like(scores)


@torch.library.custom_op("hpu::sdpa_backward", **_kernel)
def sdpa_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, probabilities: Tensor, kept: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    grad_probabilities = grad.float() @ v.float().mT * kept
    grad_scores = probabilities * (grad_probabilities - (grad_probabilities * probabilities).sum(-1, keepdim=True))
    grad_q, grad_k = grad_scores @ k.float() * scale, grad_scores.mT @ q.float() * scale
    return grad_q.to(q.dtype), grad_k.to(q.dtype), ((probabilities * kept).mT @ grad.float()).to(q.dtype)


@sdpa_backward.register_fake
def _(grad, q, k, v, probabilities, kept, scale):
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@torch.library.custom_op("hpu::ctc", **_kernel)
def ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """The reduced loss, and its gradient."""
    _enter("CTCLoss")
    if ((targets < 0) | (targets >= log_probs.shape[-1])).any():
        card.unverified("CTCLoss is tested only with valid class ids, padding included")
    if (target_lengths < 1).any() or (input_lengths < 1).any():
        card.unverified("CTCLoss is untested on empty targets and empty inputs")
    if zero_infinity:
        card.unverified("CTCLoss is untested with zero_infinity")
    batch = (log_probs, targets.long().clamp(min=0), input_lengths.tolist(), target_lengths.tolist())
    losses, alpha = torch.ops.aten._ctc_loss(*batch, blank, zero_infinity)
    if losses.isinf().any():
        card.unverified("CTCLoss is untested on a row that cannot be aligned")
    weights = 1 / (target_lengths.clamp(min=1) * len(losses)) if reduction == "mean" else torch.ones_like(losses)
    gradient = torch.ops.aten._ctc_loss_backward(weights, *batch, losses, alpha, blank, zero_infinity)
    losses = weights * (losses.nan_to_num(posinf=0.0) if zero_infinity else losses)
    return losses if reduction == "none" else losses.sum(), gradient.contiguous()


@ctc.register_fake
def _(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity):
    return log_probs.new_empty(input_lengths.shape if reduction == "none" else ()), log_probs.new_empty(log_probs.shape)
