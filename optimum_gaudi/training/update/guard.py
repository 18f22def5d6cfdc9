"""Keeping non-finite losses and gradients away from the weights, without reading the device at each step."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UsageError
from ...log import logger

# A bad step adds 1 to the strain and a good one takes this much off, so trouble persists above one step in five.
_RELIEF, _MAX_STRAIN = 0.25, 10
_CAUSES = (
    "The loss was infinite, as it is for a transcript that does not fit its audio. Leave such clips out, or set "
    "ctc_zero_infinity",
    "The loss was NaN, so inputs or weights are not finite or overflow. Check the audio and the checkpoint, or lower "
    "--learning_rate",
    "The loss was finite but its gradients were not. Lower --learning_rate, or train with --bf16 False",
)


@dataclass
class Tally:
    steps: int = 0
    bad_steps: int = 0
    loss: float = 0.0
    """The sum over the good steps."""

    def mean_loss(self) -> float:
        return self.loss / (self.steps - self.bad_steps) if self.steps > self.bad_steps else math.nan


class FiniteGuard:
    """Judges each optimizer step on the device, alike on every rank, and keeps the score there until `read`."""

    def __init__(self, accelerator: Any, total: Tally) -> None:
        self.accelerator, self.total, self.since_log = accelerator, total, Tally()
        self._steps, self._causes = 0, [0.0] * len(_CAUSES)
        self._verdict: Tensor | None = None
        self._loss, self._norm, self._strain = (self._zeros() for _ in range(3))
        self._counts = self._zeros(1 + len(_CAUSES))

    def note_loss(self, loss: Tensor) -> None:
        self._loss = self._loss + loss.detach().float()

    def note_gradients(self, gradients: Iterable[Tensor]) -> None:
        """The norm, unlike a test of each value, also catches what would overflow Adam's second moment."""
        norms = [torch.linalg.vector_norm(_local(gradient), dtype=torch.float32) for gradient in gradients]
        if norms:
            self._norm = self._norm + torch.stack(norms).square().sum().to(self._norm.device)

    def protect(self, optimizer: Any) -> None:
        """If this step is bad, make `optimizer` skip it, or failing that see gradients of zero."""
        bad = self._judge()
        # Fused SGD leaves its momentum uninitialised when its first step is skipped.
        if getattr(optimizer, "_step_supports_amp_scaling", False) and not isinstance(optimizer, torch.optim.SGD):
            optimizer.found_inf = bad.float()
            return
        for gradient in gradients_of(parameter for group in optimizer.param_groups for parameter in group["params"]):
            _local(gradient).masked_fill_(bad.to(gradient.device), 0)

    def end_step(self) -> None:
        self._judge()
        self._steps, self._verdict = self._steps + 1, None
        self._loss, self._norm = self._zeros(), self._zeros()

    def read(self, run_is_over: bool = False) -> None:
        """Bring the tallies up to date, and raise if bad steps persist. The only read of the device."""
        if self._steps:
            loss, *causes = self._counts.tolist()
            bad = round(sum(causes))
            for tally in (self.total, self.since_log):
                tally.steps += self._steps
                tally.bad_steps += bad
                tally.loss += loss
            self._causes = [before + now for before, now in zip(self._causes, causes, strict=True)]
            if bad:
                logger.warning("Ignored %d of the last %d steps as not finite. %s.", bad, self._steps, self._cause())
            self._steps, self._counts = 0, torch.zeros_like(self._counts)
        if any(self._causes) and (
            self._strain.item() >= _MAX_STRAIN or (run_is_over and self.total.bad_steps == self.total.steps)
        ):
            raise UsageError(
                f"Training stopped: {self.total.bad_steps} of {self.total.steps} steps were not finite, and it "
                f"persists. {self._cause()}."
            )

    def _judge(self) -> Tensor:
        if self._verdict is None:
            loss, norm = self.accelerator.reduce(torch.stack([self._loss, self._norm]), "mean")
            # Comparisons, which every device has a kernel for. NaN fails them all.
            loss_is_finite, loss_is_infinite = loss.abs() < math.inf, loss.abs() == math.inf
            good = loss_is_finite & (norm < math.inf)
            causes = [loss_is_infinite, ~(loss_is_finite | loss_is_infinite), loss_is_finite & ~good]
            self._counts = self._counts + torch.stack([torch.where(good, loss, 0.0), *(c.float() for c in causes)])
            self._strain = torch.where(good, self._strain - _RELIEF, self._strain + 1).clamp(min=0)
            self._verdict = ~good
        return self._verdict

    def _cause(self) -> str:
        return _CAUSES[self._causes.index(max(self._causes))]

    def _zeros(self, *size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.float32, device=self.accelerator.device)


def gradients_of(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _local(gradient: Tensor) -> Tensor:
    """The dense values that this rank holds."""
    if gradient.is_sparse:
        return gradient._values()
    return gradient.to_local() if hasattr(gradient, "to_local") else gradient
