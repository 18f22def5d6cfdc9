"""Batches from a caller's own collator. They stay on the host until their step has checked and padded them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from torch import Tensor

from ...backends.memory import explained_if_out_of_memory
from ...compat import train_batch_size
from ...log import logger
from ...models.port import static_head
from ...temporary import temporarily
from ..checkpoints.termination import with_steadfast_workers
from ..device import Device
from ..setup.choices import memory_remedy
from .padding import BatchPadder, cut_outputs, mask_of_trailing_zeros, pad_tokens
from .task import Task

Prediction = tuple[Any, Any, Any]
"""Loss, logits and labels."""


class CallerBatches:
    """The arguments called `stock` are transformers' own methods."""

    task = Task()

    def __init__(self, trainer: Any, device: Device, loss_is_overridden: bool = False) -> None:
        self.trainer, self.device, self._loss_is_overridden = trainer, device, loss_is_overridden
        self._padders: dict[bool, BatchPadder] = {}
        self._warn_once = cache(logger.warning)

    def training_loader(self, stock: Callable[[], Any]) -> Any:
        with temporarily(self.trainer.accelerator, "device_placement", False):
            return with_steadfast_workers(stock())

    def evaluation_loader(self, stock: Callable[[Any], Any], dataset: Any) -> Any:
        return self.training_loader(lambda: stock(dataset))

    def identity(self) -> dict[str, Any]:
        """What must stay as it is for a resumed run to see the batches that an unbroken one would."""
        args, dataset = self.trainer.args, self.trainer.train_dataset
        return {
            "world size": args.world_size,
            "corpus": f"{len(dataset)} examples" if hasattr(dataset, "__len__") else "a stream",
            "batch size": args.per_device_train_batch_size,
            "gradient accumulation": args.gradient_accumulation_steps,
            "seed": args.seed if args.data_seed is None else args.data_seed,
        }

    def has_custom_loss(self) -> bool:
        return bool(self.trainer.compute_loss_func or self.trainer.label_smoother or self._loss_is_overridden)

    def warm_up(self, gradients: Any) -> None:
        """Meet the run's shapes in advance. A caller's loader has no plan, so its shapes come as they come."""

    def training(self, resumed: Mapping[str, Any]) -> AbstractContextManager[Any]:
        """Around transformers' loop. `resumed` is the record of the checkpoint that it goes on from."""
        return nullcontext()

    def begin(self) -> None:
        """The loop has its state, and has yet to take a step."""

    def record(self) -> dict[str, Any]:
        """For a checkpoint. Every rank calls it."""
        return {}

    def close(self) -> None:
        """When training ends, however it does."""

    def with_mask(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Base checkpoints' processors pad with zeros and return no mask, so the padding would count as audio."""
        head = static_head(self.trainer.model)
        if head is None or not head.exact_padding or head.frontend.has_fixed_window:
            return inputs
        values = inputs.get(head.frontend.input_name)
        if inputs.get("attention_mask") is not None or not isinstance(values, Tensor) or values.ndim < 2:
            return inputs
        mask = mask_of_trailing_zeros(values)
        return inputs if mask is None else {**inputs, "attention_mask": mask}

    def for_training(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self._model_inputs(inputs, training=True)

    def report(self, logs: dict[str, float]) -> None:
        """Add to a log entry."""

    def evaluate(self, stock: Callable[[], Any], loader: Any, prefix: str) -> Any:
        return stock()

    def predict(self, stock: Callable[..., Prediction], inputs: dict[str, Any], *options: Any) -> Prediction:
        runner, inputs = self.device.runner, self.with_mask(inputs)
        with explained_if_out_of_memory(memory_remedy(self.device.backend, training=False)), self.device.running():
            if runner and "return_loss" in runner.model.input_names:
                inputs = {"return_loss": True, **inputs}
            padded = self._model_inputs(inputs, training=False)
            loss, logits, labels = stock(padded, *options)
        if runner and padded is not inputs and logits is not None:
            logits = cut_outputs(logits, runner.model.frontend, inputs)
            labels = None if labels is None else inputs["labels"].to(labels.device)
        return loss, logits, labels

    def _model_inputs(self, inputs: dict[str, Any], training: bool) -> dict[str, Any]:
        if (runner := self.device.runner) is None:
            return inputs
        head, frontend = runner.model, runner.model.frontend
        head.check_batch(inputs)
        if not runner.plan.is_static or not self._may_pad(head, inputs):
            return inputs
        rows = train_batch_size(self.trainer) if training else self.trainer.args.eval_batch_size
        if frontend.has_fixed_window:
            return pad_tokens(inputs, rows, head)
        return self._padders.setdefault(training, BatchPadder(rows, head))(inputs)

    def _may_pad(self, head: Any, inputs: Mapping[str, Any]) -> bool:
        """Whether padding is invisible: it is not to a loss of the caller's own, or in outputs other than logits."""
        shown_in = [name for name in ("mask_time_indices", "decoder_inputs_embeds") if inputs.get(name) is not None]
        shown_in += [k for k in ("output_hidden_states", "output_attentions") if inputs.get(k, getattr(head.config, k))]
        if not head.exact_padding and head.labels_per == "frame":
            shown_in.append("stock's loss over frames")
        if self.has_custom_loss():
            shown_in.append("a custom loss")
        if shown_in:
            self._warn_once(
                f"Batches are not padded to fixed shapes, as that would show in {shown_in[0]}. "
                "Each new shape is compiled: have the collator pad to a few lengths."
            )
        return not shown_in
