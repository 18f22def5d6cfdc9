"""GaudiTrainer: transformers' training loop, with one part for each thing that is added to it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import DynamoBackend
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from ..backends import select_backend
from ..backends.memory import explained_if_out_of_memory
from ..compat import accelerate_settings, pickles_weights, wrap_checkpoint_saving, wrap_optimizer_loading
from ..data.streams.stream import Mixture
from ..errors import UsageError
from .arguments import GaudiTrainingArguments
from .batches.caller import CallerBatches
from .batches.planned import PlannedBatches, check_reporting
from .batches.streamed import StreamedBatches
from .batches.task import Task
from .checkpoints.best import BestCheckpointCallback
from .checkpoints.host_copies import state_on_the_host
from .checkpoints.resuming import Checkpoints
from .checkpoints.settings import fixed_optimizer_flags, keeping_settings
from .checkpoints.termination import TerminationCallback
from .config import GaudiConfig
from .device import Device
from .reporting.callbacks import ProfilerCallback, ThroughputCallback
from .setup.choices import apply_gaudi_config, check_vocabulary, configure_kernels, memory_remedy
from .setup.distributed import choose_ddp_options, fsdp_allowed_on_cpu
from .update.gradients import Gradients
from .update.optimizer import FusedUpdate


class GaudiTrainer(Trainer):
    """A Trainer that adapts its model and runs it in the best way that the device has."""

    arguments_class = GaudiTrainingArguments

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
        kind = self.arguments_class
        args = kind(output_dir="tmp_trainer") if args is None else args
        if not isinstance(args, kind) or not isinstance(gaudi_config, GaudiConfig | None):
            raise UsageError(
                f"{type(self).__name__} takes a GaudiConfig second and {kind.__name__} third, "
                f"not {type(gaudi_config).__name__} and {type(args).__name__}. Pass args={kind.__name__}(...)."
            )
        if gaudi_config is None and args.gaudi_config_name is not None:
            gaudi_config = GaudiConfig.from_pretrained(args.gaudi_config_name)
        backend = select_backend(args.device.type)
        self._fused = fused = FusedUpdate(backend, args, gaudi_config)
        self.gaudi_config = copy.deepcopy(gaudi_config) or GaudiConfig(
            use_fused_adam=bool(fused.adamw), use_fused_clip_norm=bool(fused.clip_norm)
        )
        if gaudi_config is not None:
            apply_gaudi_config(gaudi_config, args, backend)
        if model is not None:
            configure_kernels(model, args)
            choose_ddp_options(model, args)

        self._device = Device(self, backend, fused, self._begin)
        self._batches = CallerBatches(self, self._device, type(self).compute_loss is not GaudiTrainer.compute_loss)
        self._gradients, self._checkpoints = Gradients(self), Checkpoints(self)
        self._termination = TerminationCallback(self)
        self._throughput = ThroughputCallback(backend, args.throughput_warmup_steps, args.adjust_throughput)
        self._profiler = ProfilerCallback(backend, args)
        self._while_training = ExitStack()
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
            callbacks=[self._device, self._throughput, self._profiler, *(callbacks or [])],
            optimizers=optimizers,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            # Seq2SeqTrainer lacks this argument.
            **({"optimizer_cls_and_kwargs": optimizer_cls_and_kwargs} if optimizer_cls_and_kwargs else {}),
        )
        self.add_callback(self._checkpoints)
        self.add_callback(self._termination)
        if args.load_best_model_at_end:
            self.add_callback(BestCheckpointCallback())
        wrap_checkpoint_saving(self, lambda run: self._checkpoints.saving(run, self._record()))
        wrap_optimizer_loading(self, partial(keeping_settings, self))
        check_vocabulary(self.model, processing_class)
        # Refuses a contradiction now, not at the first step.
        if self._device.plan()[0].compiled:
            self.accelerator.state.dynamo_plugin.backend = DynamoBackend.NO  # The runner compiles, once.
        if fused.clip_norm:
            self.accelerator.clip_grad_norm_ = fused.clipping(self.accelerator.clip_grad_norm_)

    # Set-up

    def create_accelerator_and_postprocess(self) -> None:
        with accelerate_settings(**vars(self.args)), fsdp_allowed_on_cpu(self.args):
            super().create_accelerator_and_postprocess()

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        configure_kernels(model, self.args)
        return model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        return self._fused.optimizer(self, partial(super().create_optimizer, *args, **kwargs))

    def get_train_dataloader(self) -> Any:
        return self._batches.training_loader(super().get_train_dataloader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return self._batches.evaluation_loader(super().get_eval_dataloader, eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._batches.evaluation_loader(super().get_test_dataloader, test_dataset)

    # Training

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in transformers, but True resumes from the newest whole checkpoint, or starts afresh if there is none."""
        checkpoint = self._checkpoints.choose(resume_from_checkpoint, self._batches.identity, self._fixed_flags)
        remedy = memory_remedy(self._device.backend, training=True)
        with (
            explained_if_out_of_memory(remedy),
            self._while_training,
            self._termination.listening(),
            closing(self._batches),
            self._batches.training(self._checkpoints.resumed),
        ):
            output = super().train(checkpoint, *args, **kwargs)
        return output._replace(training_loss=output.metrics["train_loss"])

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        """The micro-batches of one optimizer step. An empty one only holds a place."""
        self._gradients.read_if_due()
        if self.control.should_training_stop:
            return [], None
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        batches = self._checkpoints.with_placeholders(list(map(self._batches.with_mask, batches)))
        self._gradients.weigh(batches, self._batches)
        return batches, count

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if not inputs:
            return torch.zeros((), device=self.args.device)
        with self._device.running():
            inputs = self._batches.for_training(inputs)
            return self._gradients.accumulate(partial(super().training_step, model, inputs, num_items_in_batch))

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        loss, outputs = super().compute_loss(model, inputs, True, *args, **kwargs)
        self._batches.task.observe(outputs)
        if self.args.pipelining_fwd_bwd:
            self._device.backend.mark_step()
        return (loss, outputs) if return_outputs else loss

    def _begin(self) -> None:
        """The optimizer is ready, and a resumed run has its state back."""
        self._while_training.close()  # A search for the batch size begins several times.
        self._while_training.enter_context(self._gradients.guarded(self._checkpoints.resumed.get("steps", {})))
        self._while_training.enter_context(self._fused.counting_steps(self))
        self._while_training.enter_context(self._device.seeding_each_step())
        self._batches.begin()
        if self.state.global_step < self.state.max_steps:
            self._batches.warm_up(self._gradients)

    def _record(self) -> dict[str, Any]:
        """What a checkpoint notes beside transformers' files. Every rank calls it."""
        own = {"run": self._batches.identity(), "flags": self._fixed_flags()}
        return own | self._gradients.record() | self._batches.record()

    def _fixed_flags(self) -> dict[str, Any]:
        return {**self._batches.task.fixed_flags, **fixed_optimizer_flags(self.args)}

    # Evaluation and output

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        loop = partial(super().evaluation_loop, dataloader, *args, **kwargs)
        return self._batches.evaluate(loop, dataloader, kwargs.get("metric_key_prefix", "eval"))

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        self._profiler.before_prediction_step()
        return self._batches.predict(partial(super().prediction_step, model), inputs, prediction_loss_only, ignore_keys)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._batches.report(logs)
        self._throughput.correct(logs)
        logs.update(self._device.backend.monitor.counters())
        self._gradients.report(logs)
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save:
            self.gaudi_config.save_pretrained(output_dir or self.args.output_dir)
        is_pickled = self.args.use_habana and not self.args.is_sharded and pickles_weights(self.args)
        with state_on_the_host(self.model) if is_pickled else nullcontext():
            super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            self._batches.task.save_extras(Path(output_dir or self.args.output_dir))


def trainer_for(
    task: Task, args: GaudiTrainingArguments, mixture: Mixture | None = None, **options: Any
) -> GaudiTrainer:
    """One that takes `SpeechDataset`s in planned buckets, and scores them as `task` says.

    With a `mixture` it trains on that stream, and its training set is only a sample.
    """
    check_reporting(task, args)
    trainer = GaudiTrainer(args=args, **options)
    parts = trainer, trainer._device, task
    trainer._batches = PlannedBatches(*parts) if mixture is None else StreamedBatches(*parts, mixture)
    return trainer
