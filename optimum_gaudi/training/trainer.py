"""GaudiTrainer: transformers' training loop, with graphs and step marks around its steps."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from accelerate.utils import DynamoBackend
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from ..backends import Backend, select_backend
from ..errors import UsageError
from ..log import logger
from ..models.port import static_head
from ..runner import StaticRunner
from .arguments import GaudiTrainingArguments
from .config import GaudiConfig
from .setup import choose_execution, configure_kernels


class GaudiTrainer(Trainer):
    """A Trainer that adapts its model and runs it in the best way that the device has."""

    def __init__(
        self,
        model: nn.Module | None = None,
        gaudi_config: GaudiConfig | None = None,
        args: GaudiTrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        args = GaudiTrainingArguments(output_dir="tmp_trainer") if args is None else args
        if not isinstance(args, GaudiTrainingArguments) or not isinstance(gaudi_config, GaudiConfig | None):
            raise UsageError(
                "GaudiTrainer takes a GaudiConfig second and GaudiTrainingArguments third, "
                f"not {type(gaudi_config).__name__} and {type(args).__name__}. Pass args=GaudiTrainingArguments(...)."
            )
        if gaudi_config is None and args.gaudi_config_name is not None:
            gaudi_config = GaudiConfig.from_pretrained(args.gaudi_config_name)
        self.gaudi_config = copy.deepcopy(gaudi_config) or GaudiConfig()
        if self.gaudi_config.use_torch_autocast:
            args.bf16, args.mixed_precision = True, "bf16"
        self._backend = select_backend(args.device.type)
        self._runner: StaticRunner | None = None
        self._runner_model: nn.Module | None = None
        if model is not None:
            configure_kernels(model, args)

        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=[_MarkOptimizerStep(self._backend), *(callbacks or [])],
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        # Refuses a contradiction now, not at the first step.
        if choose_execution(self.model, args, self._backend)[0].compiled:
            self.accelerator.state.dynamo_plugin.backend = DynamoBackend.NO  # The runner compiles, once.

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        configure_kernels(model, self.args)
        return model

    def get_train_dataloader(self) -> Any:
        with self._batches_stay_on_host():
            return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        with self._batches_stay_on_host():
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        with self._batches_stay_on_host():
            return super().get_test_dataloader(test_dataset)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        with self._step(inputs):
            return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        with self._step(inputs):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:
            self.gaudi_config.save_pretrained(output_dir or self.args.output_dir)
        super().save_model(output_dir, _internal_call)

    @contextmanager
    def _step(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        runner = self._current_runner()
        if runner is not None:
            runner.model.check_batch(inputs)
        with runner.installed() if runner and runner.execution.is_static else nullcontext():
            yield
        self._backend.mark_step()

    def _current_runner(self) -> StaticRunner | None:
        """Built at the first step, when the model has reached its device; None for a model with no static port."""
        if self._runner_model is not self.model:
            execution, notes = choose_execution(self.model, self.args, self._backend)
            head = static_head(self.model)
            self._runner_model, self._runner = self.model, StaticRunner(head, execution) if head else None
            description = self._runner.describe(with_loss=True) if self._runner else f"Running on {self._backend.name}"
            logger.info(description)
            for note in notes:
                logger.warning(note)
        return self._runner

    @contextmanager
    def _batches_stay_on_host(self) -> Iterator[None]:
        """Loaders prepared inside leave the move to the step, which first checks the batch."""
        placement, self.accelerator.device_placement = self.accelerator.device_placement, False
        try:
            yield
        finally:
            self.accelerator.device_placement = placement


class _MarkOptimizerStep(TrainerCallback):
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.backend.mark_step()
