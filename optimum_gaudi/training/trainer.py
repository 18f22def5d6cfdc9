"""GaudiTrainer: transformers' training loop, with graphs and step marks around its steps."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import DynamoBackend, is_compiled_module
from torch import Tensor, nn
from transformers import TrainerCallback

from ..backends import select_backend
from ..backends.memory import explained_if_out_of_memory
from ..compat import accelerate_settings
from ..errors import UsageError
from ..execution.runner import DEFAULT_MAX_GRAPHS, StaticRunner
from ..log import logger
from ..models.port import static_head, unwrapped
from .arguments import GaudiTrainingArguments
from .batches.padding import BatchPadder, cut_outputs, pad_seq2seq
from .checkpoints.best import BestCheckpointCallback
from .checkpoints.termination import with_steadfast_workers
from .config import GaudiConfig
from .reporting.callbacks import DeviceCallback, ProfilerCallback, StepSeedCallback, ThroughputCallback
from .setup.choices import (
    apply_gaudi_config,
    check_vocabulary,
    choose_execution,
    configure_kernels,
    dynamic_shape_notes,
    memory_remedy,
)
from .setup.distributed import choose_ddp_options, fsdp_allowed_on_cpu
from .temporary import temporarily
from .update.gradients import GuardedTrainer
from .update.optimizer import FusedUpdate
from .update.step_counts import adopt_counts, counted_per_parameter


class GaudiTrainer(GuardedTrainer):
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
        self._backend = backend = select_backend(args.device.type)
        self._update = update = FusedUpdate(backend, args, gaudi_config)
        self.gaudi_config = copy.deepcopy(gaudi_config) or GaudiConfig(
            use_fused_adam=bool(update.adamw), use_fused_clip_norm=bool(update.clip_norm)
        )
        if gaudi_config is not None:
            apply_gaudi_config(gaudi_config, args, backend)
        if model is not None:
            configure_kernels(model, args)
            choose_ddp_options(model, args)

        self._runner: StaticRunner | None = None
        self._runner_model: nn.Module | None = None
        self._padders: dict[bool, BatchPadder] = {}
        self._warnings: set[str] = set()
        self._throughput = ThroughputCallback(backend, args.throughput_warmup_steps, args.adjust_throughput)
        self._profiler = ProfilerCallback(backend, args)
        self._seeds = StepSeedCallback()
        own_callbacks = [DeviceCallback(backend, self._begin), self._seeds, self._throughput, self._profiler]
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
            callbacks=[*own_callbacks, *(callbacks or [])],
            optimizers=optimizers,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            # Seq2SeqTrainer lacks this argument.
            **({"optimizer_cls_and_kwargs": optimizer_cls_and_kwargs} if optimizer_cls_and_kwargs else {}),
        )
        check_vocabulary(self.model, processing_class)
        if args.load_best_model_at_end:
            self.add_callback(BestCheckpointCallback())
        # Refuses a contradiction now, not at the first step.
        if choose_execution(self.model, args, backend, self._graph_budget())[0].compiled:
            self.accelerator.state.dynamo_plugin.backend = DynamoBackend.NO  # The runner compiles, once.
        if update.clip_norm:
            self.accelerator.clip_grad_norm_ = update.clipping(self.accelerator.clip_grad_norm_)

    # Set-up

    def create_accelerator_and_postprocess(self) -> None:
        with accelerate_settings(self.args), fsdp_allowed_on_cpu(self.args):
            super().create_accelerator_and_postprocess()

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        configure_kernels(model, self.args)
        return model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None or self._update.adamw is None:
            return super().create_optimizer(*args, **kwargs)
        settings = self.args
        betas = (settings.adam_beta1, settings.adam_beta2)
        options = {"lr": settings.learning_rate, "betas": betas, "eps": settings.adam_epsilon}
        with temporarily(self, "optimizer_cls_and_kwargs", (self._update.adamw, options)):
            optimizer = super().create_optimizer(*args, **kwargs)
        # An empty group is reported to crash FusedAdamW.
        optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
        return optimizer

    # Batches stay on the host until their step has checked and padded them.

    def get_train_dataloader(self) -> Any:
        with temporarily(self.accelerator, "device_placement", False):
            return with_steadfast_workers(super().get_train_dataloader())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        with temporarily(self.accelerator, "device_placement", False):
            return with_steadfast_workers(super().get_eval_dataloader(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        with temporarily(self.accelerator, "device_placement", False):
            return with_steadfast_workers(super().get_test_dataloader(test_dataset))

    # Steps

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with explained_if_out_of_memory(memory_remedy(self._backend, training=True)):
            return super().train(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if not inputs:
            return torch.zeros((), device=self.args.device)
        with self._on_device():
            return super().training_step(model, self._checked_and_padded(inputs, training=True), num_items_in_batch)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        self._profiler.before_prediction_step()
        return self._predict(model, inputs, prediction_loss_only, ignore_keys)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        result = super().compute_loss(*args, **kwargs)
        if self.args.pipelining_fwd_bwd:
            self._backend.mark_step()
        return result

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._throughput.correct(logs)
        logs.update(self._backend.counters())
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:
            self.gaudi_config.save_pretrained(output_dir or self.args.output_dir)
        super().save_model(output_dir, _internal_call)

    def _predict(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None
    ) -> tuple[Any, Any, Any]:
        with explained_if_out_of_memory(memory_remedy(self._backend, training=False)), self._on_device():
            if self._runner and "return_loss" in self._runner.model.input_names:
                inputs = {"return_loss": True, **inputs}
            padded = self._checked_and_padded(inputs, training=False)
            loss, logits, labels = super().prediction_step(model, padded, prediction_loss_only, ignore_keys)
        if padded is not inputs and logits is not None:
            logits = cut_outputs(logits, static_head(self.model), inputs)
            labels = None if labels is None else inputs["labels"].to(labels.device)
        return loss, logits, labels

    def _begin(self) -> None:
        self._start_guard()
        self._settle_step_counts()
        if self._backend.compiled_graphs_keep_random_state and self._is_compiled():
            self._hooks.enter_context(self._seeds.switched_on())
        if self.state.global_step < self.state.max_steps:
            self._warm_up()

    def _settle_step_counts(self) -> None:
        optimizer, fused = self._innermost_optimizer(), self._backend.fused_adamw()
        if not self.args.is_sharded and type(optimizer) in (fused, torch.optim.AdamW):
            late = unwrapped(self.model).base_model.parameters() if self.args.head_only_steps else ()
            adopt_counts(optimizer, dict.fromkeys(late, self.args.head_only_steps))
            if type(optimizer) is fused:
                self._hooks.enter_context(counted_per_parameter(optimizer))

    def _is_compiled(self) -> bool:
        execution, _ = choose_execution(self.model, self.args, self._backend, self._graph_budget())
        return execution.compiled or self.args.torch_compile or any(map(is_compiled_module, self.model.modules()))

    def _warm_up(self) -> None:
        """Meet the run's shapes in advance. A caller's own loader has no plan, so its shapes come as they come."""

    def _graph_budget(self) -> int:
        return DEFAULT_MAX_GRAPHS

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        runner = self._current_runner()
        with runner.installed() if runner and runner.is_static else nullcontext():
            yield
        self._backend.mark_step()

    def _current_runner(self) -> StaticRunner | None:
        """Built at the first step, when the model has reached its device; None for a model with no static port."""
        if self._runner_model is not self.model:
            execution, notes = choose_execution(self.model, self.args, self._backend, self._graph_budget())
            head = static_head(self.model)
            self._runner_model, self._runner = self.model, StaticRunner(head, execution) if head else None
            line = self._runner.describe(with_loss=True) if self._runner else f"Running on {self._backend.name}"
            logger.info(line if self.optimizer is None else f"{line}; {self._update.describe(self.optimizer)}")
            if self.gaudi_config.use_dynamic_shapes and self.args.use_habana:
                notes += dynamic_shape_notes(execution, self._backend)
            for note in notes:
                logger.warning(note)
        return self._runner

    def _checked_and_padded(self, inputs: dict[str, Any], training: bool) -> dict[str, Any]:
        if self._runner is None:
            return inputs
        head = self._runner.model
        head.check_batch(inputs)
        if "input_values" in inputs and inputs.get("attention_mask") is None and head.exact_padding:
            self._warn_once(
                "A batch has no attention_mask, so any padding in it counts as audio and changes the results. "
                "Pass return_attention_mask=True where the collator pads."
            )
        if not self._runner.is_static or not self._pads_batches(inputs):
            return inputs
        rows = self._train_batch_size if training else self.args.eval_batch_size
        if "input_features" in inputs:
            return pad_seq2seq(inputs, rows, head.config)
        return self._padders.setdefault(training, BatchPadder(rows, head))(inputs)

    def _pads_batches(self, inputs: Mapping[str, Any]) -> bool:
        """Whether padding is invisible: it is not to a loss of the caller's own, or in outputs other than logits."""
        config = self._runner.model.config  # type: ignore[union-attr]
        visible_to = [name for name in ("mask_time_indices", "decoder_inputs_embeds") if inputs.get(name) is not None]
        visible_to += [k for k in ("output_hidden_states", "output_attentions") if inputs.get(k, getattr(config, k))]
        if not self._runner.model.exact_padding and self._runner.model.labels_per == "frame":  # type: ignore[union-attr]
            visible_to.append("stock's loss over frames")
        if self._has_custom_loss():
            visible_to.append("a custom loss")
        if visible_to:
            self._warn_once(
                f"Batches are not padded to fixed shapes, as that would show in {visible_to[0]}. "
                "Each new shape is compiled: have the collator pad to a few lengths."
            )
        return not visible_to

    def _has_custom_loss(self) -> bool:
        overridden = type(self).compute_loss is not GaudiTrainer.compute_loss
        return bool(self.compute_loss_func or self.label_smoother or overridden)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)
