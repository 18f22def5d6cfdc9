"""The trainer behind every recipe: planned buckets in, one small result per clip out."""

import hashlib
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks

from ...data.batching.buckets import BucketPlan, Shape
from ...data.batching.loading import FILLER, BucketLoader, BucketSampler, SpeechDataset
from ...errors import UsageError, first_line, some_of
from ...execution.warm_up import warm_up
from ...models.port import unwrapped
from ..arguments import GaudiTrainingArguments
from ..checkpoints.termination import with_steadfast_workers
from ..reporting.progress import AudioRateCallback, show_on_progress_bar
from ..trainer import GaudiTrainer

DEFAULT_BUCKETS = 8
# Evaluation keeps clips of any length. A batch of longer ones than this gets fewer rows.
_EVALUATION_SECONDS_PER_ROW = 30
_TOLERATED_BAD_CLIPS = 10


def plan_dataset(dataset: SpeechDataset, args: GaudiTrainingArguments, training: bool) -> BucketPlan:
    rows: int | None = args.train_batch_size if training else args.eval_batch_size
    seconds = None if training else args.eval_batch_size * _EVALUATION_SECONDS_PER_ROW
    if args.batch_seconds is not None:
        rows, seconds = None, args.batch_seconds
    budget = None if seconds is None else max(round(seconds * dataset.sampling_rate), 1)
    return dataset.plan(rows, args.max_graphs or DEFAULT_BUCKETS, args.world_size, budget)


class _EpochCallback(TrainerCallback):
    """After resuming in mid-epoch, some transformers releases leave the sampler in epoch 0."""

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = kwargs["train_dataloader"]
        loader.set_epoch(state.global_step // -(-len(loader) // args.gradient_accumulation_steps))


class BucketedTrainer(GaudiTrainer):
    """Trains on `SpeechDataset`s. A task says what to keep of each evaluated clip, and how to score it."""

    metric_names: tuple[str, ...]
    """The keys of `_score`."""

    def __init__(self, *, args: GaudiTrainingArguments, **kwargs: Any) -> None:
        choices = (*self.metric_names, "loss")
        if (args.metric_for_best_model or "loss").removeprefix("eval_") not in choices:
            raise UsageError(
                f"Unknown --metric_for_best_model {args.metric_for_best_model}. Choose {some_of(choices)}."
            )
        for integration in get_reporting_integration_callbacks(args.report_to):
            try:
                integration()
            except (RuntimeError, ImportError) as error:
                raise UsageError(f"{first_line(error)}. Install it, or change --report_to.") from error
        super().__init__(args=args, **kwargs)
        self.label_names = ["labels"]
        self._audio_rate = AudioRateCallback(self._backend, self.args.throughput_warmup_steps)
        self.add_callback(self._audio_rate)
        self.add_callback(_EpochCallback())
        self._clips_met = self._bad_clips_met = 0
        self.on_bad_clip: Callable[[Any, str], None] = lambda _, problem: self._warn_once(problem)
        """Told of a clip whose header was fine but whose audio is not. Its row is left empty."""
        self._warm_eval_shapes: set[Shape] = set()
        self._results: list[tuple[int, Any]] = []
        self._losses: list[tuple[float, int]] = []

    # What a task supplies

    def _read(self, outputs: Any, batch: Mapping[str, Tensor]) -> list[Any]:
        """One small value per row, from the model's outputs other than the loss."""
        raise NotImplementedError

    def _score(self, dataset: SpeechDataset, results: list[Any]) -> dict[str, float]:
        """Metrics from each clip's value, in the dataset's order."""
        raise NotImplementedError

    # Loading

    def get_train_dataloader(self) -> BucketLoader:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return self._loader(self.train_dataset, self._training_plan, seed)

    def get_eval_dataloader(self, eval_dataset: SpeechDataset | None = None) -> BucketLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = self._loader(dataset, plan_dataset(dataset, self.args, training=False), seed=None)
        self._warm_up_evaluation(loader)
        return loader

    @cached_property
    def _training_plan(self) -> BucketPlan:
        return plan_dataset(self.train_dataset, self.args, training=True)

    def _loader(self, dataset: SpeechDataset, plan: BucketPlan, seed: int | None) -> BucketLoader:
        # Not prepared by accelerate: the sampler shards, and filler rows replace its repeated clips.
        args = self.args
        loader = BucketLoader(
            dataset,
            BucketSampler(plan, seed, args.process_index),
            ahead=not args.use_cpu,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers and seed is not None,
            prefetch_factor=args.dataloader_prefetch_factor,
        )
        return with_steadfast_workers(loader)

    @cached_property
    def _corpus_digest(self) -> str:
        """Paths are no part of it, so a corpus may move."""
        dataset, digest = self.train_dataset, hashlib.sha256()
        for index, (clip, length) in enumerate(zip(dataset.clips, dataset.lengths, strict=True)):
            labels = [] if dataset.labels is None else list(dataset.labels[index])
            digest.update(ascii((clip.id, length, labels)).encode())
        return f"{len(dataset)} clips (digest {digest.hexdigest()[:12]})"

    def _run_identity(self) -> dict[str, Any]:
        identity = super()._run_identity() | {"corpus": self._corpus_digest}
        del identity["batch size"]
        buckets = (f"{len(b.members)} in {b.shape.rows}x{b.shape.samples}" for b in self._training_plan.buckets)
        return identity | {"bucket plan": f"[{', '.join(buckets)}]"}

    # Steps

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if inputs:
            self._audio_rate.count(self.train_dataset, inputs["clips"].tolist())
            self._report_problems(self.train_dataset, inputs)
        return super().training_step(model, _model_inputs(inputs), num_items_in_batch)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[None, None, None]:
        """Keeps each clip's result on the host. The loop gets nothing, so it gathers and stores no logits."""
        self._profiler.before_prediction_step()
        self._report_problems(self.callback_handler.eval_dataloader.speech, inputs)
        loss, results = self._evaluate_batch(model, inputs)
        clips, terms = inputs["clips"].tolist(), unwrapped(self.model).count_loss_terms(inputs)
        self._results += [(clip, result) for clip, result in zip(clips, results, strict=True) if clip != FILLER]
        self._losses.append((loss, len(clips) - clips.count(FILLER)) if terms is None else (loss * terms, terms))
        return None, None, None

    def evaluation_loop(
        self, dataloader: BucketLoader, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> Any:
        self._results, self._losses, started = [], [], time.perf_counter()
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        results, losses = dict(gather_object(self._results)), gather_object(self._losses)
        dataset, plan = dataloader.speech, dataloader.plan
        metrics = {
            "loss": sum(loss for loss, _ in losses) / max(sum(terms for _, terms in losses), 1),
            **self._score(dataset, [results[clip] for clip in range(len(dataset))]),
            "audio_seconds_per_second": plan.real_samples / dataset.sampling_rate / (time.perf_counter() - started),
            "padding": plan.padding,
            "graphs": len(plan.shapes),
        }
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            prefix, plan = "" if "loss" in logs else "train_", self._training_plan
            if (rate := self._audio_rate.rate()) is not None:
                logs[f"{prefix}audio_seconds_per_second"] = sum(gather_object([rate]))
            logs.update({f"{prefix}padding": plan.padding, f"{prefix}graphs": len(plan.shapes)})
        super().log(logs, start_time)
        show_on_progress_bar(self.callback_handler.callbacks, self.state.log_history)

    def _report_problems(self, dataset: SpeechDataset, batch: Mapping[str, Any]) -> None:
        self._clips_met += int((batch["clips"] != FILLER).sum())
        for index, problem in batch.get("problems", {}).items():
            self.on_bad_clip(dataset.clips[index], problem)
            self._bad_clips_met += 1
            if self._bad_clips_met >= max(self._clips_met / 2, _TOLERATED_BAD_CLIPS):
                raise UsageError(
                    f"{self._bad_clips_met} of {self._clips_met} clips so far could not be read. {problem}"
                )

    def _evaluate_batch(self, model: nn.Module, batch: dict[str, Any]) -> tuple[float, list[Any]]:
        loss, outputs, _ = self._predict(model, _model_inputs(batch), False, ["hidden_states", "attentions"])
        with torch.no_grad():
            return float(loss), self._read(outputs, batch)

    def _pads_batches(self, inputs: Mapping[str, Any]) -> bool:
        return False

    # Warm-up

    def _graph_budget(self) -> int:
        return DEFAULT_BUCKETS

    def _warm_up(self) -> None:
        if (runner := self._runner_to_warm_up()) is None:
            return

        def step(batch: dict[str, Tensor]) -> None:
            # A later micro-batch adds to gradients that exist, which is another recipe.
            self.current_gradient_accumulation_steps = count = self.args.gradient_accumulation_steps
            self.model.zero_grad()
            self._weigh([batch] * count)
            for _ in range(min(count, 2)):
                self.training_step(self.model_wrapped, batch)

        with self._rehearsing():
            warm_up(runner, self._training_plan.shapes, self.train_dataset.filler_batch, step, training=True)
        self.model.zero_grad()
        if self.eval_dataset is not None:
            self.get_eval_dataloader()

    def _warm_up_evaluation(self, loader: BucketLoader) -> None:
        if (shapes := set(loader.plan.shapes) - self._warm_eval_shapes) and (runner := self._runner_to_warm_up()):
            self.model.eval()  # Each training step switches back.
            filler = loader.speech.filler_batch
            warm_up(runner, shapes, filler, lambda batch: self._evaluate_batch(self.model, batch), training=False)
            self._warm_eval_shapes |= shapes

    def _runner_to_warm_up(self) -> Any:
        # DeepSpeed's backward also steps the optimizer, and FSDP's keeps state between calls.
        is_static = self._backend.needs_static_shapes or self.args.cuda_graphs
        return self._current_runner() if is_static and not self.args.is_sharded else None


def _model_inputs(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if name not in ("clips", "problems")}
