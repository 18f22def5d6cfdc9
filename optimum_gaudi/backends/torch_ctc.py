"""torch's CTC loss as one opaque operator.

`F.ctc_loss` turns its lengths into Python lists, which a tracer would freeze or stop at. Inside a
custom operator they are read afresh on every call, so the model still compiles as one graph.
"""

from typing import Any

import torch
from torch import Tensor

from ..errors import UsageError


def check_label_ids(labels: Tensor, vocab_size: int) -> None:
    """Raise if an id is outside the vocabulary. Reads `labels`, so call it while they are on the host."""
    if labels.numel() and (largest := int(labels.max())) >= vocab_size:
        raise UsageError(
            f"Label id {largest} is outside the model's vocabulary (vocab_size={vocab_size}). "
            "Encode the text with the model's own tokenizer, or load the model with vocab_size=len(tokenizer)."
        )


def torch_ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> Tensor:
    """Loss per row `[B]` for `log_probs` `[T, B, V]` and padded `targets` `[B, S]`."""
    return _loss_and_gradient(log_probs, targets, input_lengths, target_lengths, blank, log_probs.requires_grad)[0]


@torch.library.custom_op("optimum_gaudi::ctc_loss", mutates_args=())
def _loss_and_gradient(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    check_label_ids(targets, log_probs.shape[-1])
    batch = (log_probs, targets.long(), input_lengths.tolist(), target_lengths.tolist())
    losses, log_alpha = torch.ops.aten._ctc_loss(*batch, blank)
    if not with_gradient:
        return losses, log_probs.new_empty(0)
    gradient = torch.ops.aten._ctc_loss_backward(torch.ones_like(losses), *batch, losses, log_alpha, blank)
    return losses, gradient.contiguous()


@_loss_and_gradient.register_fake
def _shapes(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    return log_probs.new_empty(log_probs.shape[1]), log_probs.new_empty(log_probs.shape if with_gradient else (0,))


def _keep_gradient(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, grad_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return ctx.saved_tensors[0] * grad_losses[:, None], None, None, None, None, None


_loss_and_gradient.register_autograd(_backward, setup_context=_keep_gradient)
