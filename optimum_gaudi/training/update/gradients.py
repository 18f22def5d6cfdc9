"""What reaches the optimizer: gradients that weigh every clip alike, and are finite."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from ...models.port import static_head, unwrapped
from ..checkpoints.resuming import ResumableTrainer
from ..temporary import temporarily
from .guard import FiniteGuard, Tally, gradients_of

_STEPS_BETWEEN_READS = 100


class GuardedTrainer(ResumableTrainer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._guard: FiniteGuard | None = None
        self._weights: deque[Tensor] = deque()
        self._hooks = ExitStack()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._hooks, temporarily(self, "_guard", None):
            output = super().train(*args, **kwargs)
        return output._replace(training_loss=output.metrics["train_loss"])

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        if self._guard and self.state.global_step % _STEPS_BETWEEN_READS == 0:
            self._guard.read()
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._weigh(batches)
        return batches, count

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        weight = self._weights.popleft() if self._weights else None
        backward, guard = self.accelerator.backward, self._guard

        def weighted_backward(loss: Tensor, **options: Any) -> None:
            loss = loss if weight is None else loss * weight
            if guard:
                guard.note_loss(loss)
            backward(loss, **options)

        with temporarily(self.accelerator, "backward", weighted_backward):
            loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            self._settle_gradients()
        return loss if weight is None else loss * weight

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if (guard := self._guard) and ("loss" in logs or "train_loss" in logs):
            guard.read(run_is_over="train_loss" in logs)
            if "loss" in logs:
                logs["loss"], guard.since_log = guard.since_log.mean_loss(), Tally()
            elif guard.total.steps:
                logs["train_loss"] = guard.total.mean_loss()
            logs["nonfinite_steps"] = guard.total.bad_steps
        super().log(logs, start_time)

    def _notes_for_checkpoint(self) -> dict[str, Any]:
        if self._guard is None:
            return super()._notes_for_checkpoint()
        self._guard.read()
        return super()._notes_for_checkpoint() | {"steps": asdict(self._guard.total)}

    def _start_guard(self) -> None:
        """Call it when the optimizer is ready. fp16 needs none: its loss scaler overflows and skips by design."""
        self._hooks.close()
        if self.accelerator.scaler is not None or self.args.fp16:
            return
        self._guard = guard = FiniteGuard(self.accelerator, Tally(**self._resumed_record.get("steps", {})))
        optimizer = self._innermost_optimizer()
        self._hooks.callback(vars(optimizer).pop, "found_inf", None)
        if self.is_deepspeed_enabled:  # It takes the gradients away as they come, and steps inside backward.
            for parameter in filter(lambda parameter: parameter.requires_grad, self.model.parameters()):
                self._hooks.enter_context(parameter.register_hook(lambda gradient: guard.note_gradients([gradient])))
            self._hooks.enter_context(optimizer.register_step_pre_hook(lambda *_: guard.protect(optimizer)))

    @contextmanager
    def _rehearsing(self) -> Iterator[None]:
        """Inside, steps are judged as usual but not counted."""
        with temporarily(self, "_guard", self._guard and FiniteGuard(self.accelerator, Tally())):
            yield

    def _has_custom_loss(self) -> bool:
        raise NotImplementedError

    def _weigh(self, batches: list[Mapping[str, Any]]) -> None:
        """Give each micro-batch the factor that turns the mean over batches and ranks into one batch's loss."""
        self._weights.clear()
        head, given = static_head(self.model), [batch for batch in batches if batch]
        if head is None or self._has_custom_loss() or not given or self.args.n_gpu > 1:
            return
        factors, terms = zip(*(self._share_of(head, batch) for batch in given), strict=True)
        shares = torch.tensor(factors, dtype=torch.float32).to(self.args.device)
        if None not in terms:
            total = torch.tensor(float(sum(terms))).to(self.args.device)
            shares = shares / self.accelerator.reduce(total, "sum").clamp(min=1)
        self._weights.extend(shares * (len(batches) * self.args.world_size))

    def _share_of(self, head: Any, batch: Mapping[str, Any]) -> tuple[int, int | None]:
        """What turns the batch's loss into a sum, and what the batch adds to the step's divisor if there is one."""
        terms = head.count_loss_terms(batch)
        return 1 if terms is None else terms, terms

    def _settle_gradients(self) -> None:
        if self.state.global_step < self.args.head_only_steps:
            # Dropped, not frozen: DDP and the graphs keep one set of parameters for the whole run.
            unwrapped(self.model).base_model.zero_grad()
        if self._guard is None:
            return
        if not self.is_deepspeed_enabled:
            self._guard.note_gradients(gradients_of(self.model.parameters()))
            self._guard.protect(self._innermost_optimizer())
        self._guard.end_step()

    def _innermost_optimizer(self) -> Any:
        optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return optimizer
