"""Gradients that weigh every clip alike, and are finite."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ...models.port import static_head, unwrapped
from ...temporary import temporarily
from .guard import FiniteGuard, Tally, gradients_of
from .optimizer import innermost

_STEPS_BETWEEN_READS = 100


class Gradients:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._guard: FiniteGuard | None = None
        self._weights: deque[Tensor] = deque()

    @contextmanager
    def guarded(self, earlier_steps: Mapping[str, Any]) -> Iterator[None]:
        """Enter it when the optimizer is ready. fp16 needs no guard: its loss scaler overflows and skips by design."""
        trainer, optimizer = self._trainer, innermost(self._trainer.optimizer)
        with ExitStack() as hooks:
            if trainer.accelerator.scaler is None and not trainer.args.fp16:
                guard = FiniteGuard(trainer.accelerator, Tally(**earlier_steps))
                hooks.enter_context(temporarily(self, "_guard", guard))
                hooks.callback(vars(optimizer).pop, "found_inf", None)
                if trainer.is_deepspeed_enabled:  # It takes the gradients away as they come, and steps inside backward.
                    for parameter in filter(lambda parameter: parameter.requires_grad, trainer.model.parameters()):
                        hooks.enter_context(parameter.register_hook(lambda gradient: guard.note_gradients([gradient])))
                    hooks.enter_context(optimizer.register_step_pre_hook(lambda *_: guard.protect(optimizer)))
            yield

    def rehearsing(self) -> Any:
        """Inside, steps are judged as usual but not counted."""
        return temporarily(self, "_guard", self._guard and FiniteGuard(self._trainer.accelerator, Tally()))

    def read_if_due(self) -> None:
        if self._guard and self._trainer.state.global_step % _STEPS_BETWEEN_READS == 0:
            self._guard.read()

    def weigh(self, batches: list[Mapping[str, Any]], source: Any) -> None:
        """Give each micro-batch the factor that turns the mean over batches and ranks into one batch's loss."""
        trainer, args = self._trainer, self._trainer.args
        self._weights.clear()
        head, given = static_head(trainer.model), [batch for batch in batches if batch]
        if head is None or source.has_custom_loss() or not given or args.n_gpu > 1:
            return
        factors, terms = zip(*(source.task.share_of(head, batch) for batch in given), strict=True)
        shares = torch.tensor(factors, dtype=torch.float32).to(args.device)
        if None not in terms:
            total = torch.tensor(float(sum(terms))).to(args.device)
            shares = shares / trainer.accelerator.reduce(total, "sum").clamp(min=1)
        self._weights.extend(shares * (len(batches) * args.world_size))

    def accumulate(self, training_step: Callable[[], Tensor]) -> Tensor:
        """Run one micro-batch with its weight. After a step's last, the gradients are ready for the optimizer."""
        weight, accelerator = self._weights.popleft() if self._weights else None, self._trainer.accelerator
        backward = accelerator.backward

        def weighted_backward(loss: Tensor, **options: Any) -> None:
            loss = loss if weight is None else loss * weight
            if self._guard:
                self._guard.note_loss(loss)
            backward(loss, **options)

        with temporarily(accelerator, "backward", weighted_backward):
            loss = training_step()
        if accelerator.sync_gradients:
            self._end_step()
        return loss if weight is None else loss * weight

    def report(self, logs: dict[str, float]) -> None:
        """Make the logged loss that of the good steps."""
        if (guard := self._guard) and ("loss" in logs or "train_loss" in logs):
            guard.read(run_is_over="train_loss" in logs)
            if "loss" in logs:
                logs["loss"], guard.since_log = guard.since_log.mean_loss(), Tally()
            elif guard.total.steps:
                logs["train_loss"] = guard.total.mean_loss()
            logs["nonfinite_steps"] = guard.total.bad_steps

    def record(self) -> dict[str, Any]:
        if self._guard is None:
            return {}
        self._guard.read()
        return {"steps": asdict(self._guard.total)}

    def _end_step(self) -> None:
        trainer = self._trainer
        if trainer.state.global_step < trainer.args.head_only_steps:
            # Dropped, not frozen: DDP and the graphs keep one set of parameters for the whole run.
            unwrapped(trainer.model).base_model.zero_grad()
        if self._guard is None:
            return
        if not trainer.is_deepspeed_enabled:
            self._guard.note_gradients(gradients_of(trainer.model.parameters()))
            self._guard.protect(innermost(trainer.optimizer))
        self._guard.end_step()
