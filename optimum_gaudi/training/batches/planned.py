"""A recipe's batches: planned buckets in, one small result per clip out."""

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cache, cached_property, partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks

from ...data.batching.buckets import BucketPlan, Shape
from ...data.batching.loader import BucketLoader
from ...data.batching.loading import FILLER, BucketSampler, SpeechDataset
from ...errors import UsageError, first_line, some_of
from ...execution.warm_up import warm_up
from ...log import logger
from ...models.port import unwrapped
from ...workers.cores import default_workers
from ..arguments import GaudiTrainingArguments
from ..device import Device
from ..reporting.progress import AudioRateCallback, ProgressBarCallback
from .caller import CallerBatches, Prediction
from .task import Task

DEFAULT_BUCKETS = 8
# Evaluation keeps clips of any length. A batch of longer ones than this gets fewer rows.
_EVALUATION_SECONDS_PER_ROW = 30
_TOLERATED_BAD_CLIPS = 10
_NOTES = ("clips", "problems", "repairs", "step")


def check_reporting(task: Task, args: GaudiTrainingArguments) -> None:
    choices = (*task.metric_names, "loss")
    if (args.metric_for_best_model or "loss").removeprefix("eval_") not in choices:
        raise UsageError(f"Unknown --metric_for_best_model {args.metric_for_best_model}. Choose {some_of(choices)}.")
    for integration in get_reporting_integration_callbacks(args.report_to):
        try:
            integration()
        except (RuntimeError, ImportError) as error:
            raise UsageError(f"{first_line(error)}. Install it, or change --report_to.") from error


def by_corpus(dataset: SpeechDataset, indices: Iterable[int]) -> dict[str, list[int]]:
    """Empty unless the run has several."""
    parts = defaultdict[str, list[int]](list)
    for index in indices:
        if corpus := getattr(dataset.clips[index], "corpus", None):
            parts[corpus].append(index)
    return parts


def plan_dataset(
    dataset: SpeechDataset, args: GaudiTrainingArguments, training: bool, ranks: int | None = None, spare: int = 0
) -> BucketPlan:
    """For the run's `ranks` by default, and with so many of its graphs to `spare`."""
    rows = args.train_batch_size if training else args.eval_batch_size
    seconds = None if training else rows * _EVALUATION_SECONDS_PER_ROW
    if args.batch_seconds is not None:
        rows, seconds = 0, args.batch_seconds
    return dataset.plan(rows, seconds, (args.max_graphs or DEFAULT_BUCKETS) - spare, ranks or args.world_size)


class PlannedBatches(CallerBatches, TrainerCallback):
    def __init__(self, trainer: Any, device: Device, task: Task) -> None:
        super().__init__(trainer, device)
        self.task, self.args, task.device, device.graph_budget = task, trainer.args, device, DEFAULT_BUCKETS
        self._audio_rate = AudioRateCallback(device.backend, self.args.throughput_warmup_steps)
        trainer.label_names = list(task.label_names)
        for callback in (self._audio_rate, self, task, ProgressBarCallback(trainer.callback_handler.callbacks)):
            trainer.add_callback(callback)
        self._clips_met = self._bad_clips_met = 0
        self._warn_once = cache(partial(logger.warning, "%s"))
        self._warm_shapes: set[tuple[bool, Shape]] = set()
        self._feed: Any = None
        self._samples = Counter[str]()
        self._results: list[tuple[int, Any]] = []
        self._losses: list[tuple[float, int]] = []

    @cached_property
    def plan(self) -> BucketPlan:
        return plan_dataset(self.trainer.train_dataset, self.args, training=True)

    def training_loader(self, stock: Callable[[], Any]) -> BucketLoader:
        self._feed = (loader := self._loader(self.trainer.train_dataset, self.plan, super().identity()["seed"])).feed
        return loader

    def evaluation_loader(self, stock: Any, dataset: SpeechDataset | None) -> BucketLoader:
        dataset = self.trainer.eval_dataset if dataset is None else dataset
        plan = plan_dataset(dataset, self.args, training=False)
        step = partial(self.predict, partial(Trainer.prediction_step, self.trainer, self.trainer.model))
        self._warm_up(dataset, plan.shapes, step, training=False)
        return self._loader(dataset, plan, seed=None)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """After resuming in mid-epoch, some transformers releases leave the sampler in epoch 0."""
        loader = kwargs["train_dataloader"]
        loader.set_epoch(state.global_step // -(-len(loader) // args.gradient_accumulation_steps))

    def close(self) -> None:
        if self._feed:
            self._feed.close()

    def identity(self) -> dict[str, Any]:
        identity = super().identity() | {"corpus": self._corpus_digest}
        del identity["batch size"]
        buckets = (f"{len(b.members)} in {b.shape.rows}x{b.shape.samples}" for b in self.plan.buckets)
        return identity | {"bucket plan": f"[{', '.join(buckets)}]"}

    def has_custom_loss(self) -> bool:
        return bool(self.task.label_names) and super().has_custom_loss()

    def warm_up(self, gradients: Any) -> None:
        trainer = self.trainer

        def step(batch: dict[str, Tensor]) -> None:
            # A later micro-batch adds to gradients that exist, which is another recipe.
            trainer.current_gradient_accumulation_steps = count = self.args.gradient_accumulation_steps
            trainer.model.zero_grad()
            gradients.weigh([batch] * count, self)
            for _ in range(min(count, 2)):
                trainer.training_step(trainer.model_wrapped, batch)

        with gradients.rehearsing():
            self._warm_up(trainer.train_dataset, self._shapes(), step, training=True)
        trainer.model.zero_grad()
        if self._warm_shapes and trainer.eval_dataset is not None:
            trainer.get_eval_dataloader()

    def for_training(self, inputs: dict[str, Any]) -> dict[str, Any]:
        dataset, clips = self._dataset_of(inputs), inputs["clips"].tolist()
        self._audio_rate.count(dataset, clips)
        for index in (index for index in clips if index != FILLER and index not in inputs.get("problems", ())):
            if corpus := getattr(dataset.clips[index], "corpus", None):
                self._samples[corpus] += dataset.lengths[index]
        self._report_problems(dataset, inputs)
        return super().for_training(self._without_notes(inputs))

    def training(self, resumed: Mapping[str, Any]) -> AbstractContextManager[Any]:
        self._samples = Counter[str](resumed.get("samples", {}) if self.args.process_index == 0 else {})
        return nullcontext()

    def record(self) -> dict[str, Any]:
        return {"samples": samples} if (samples := self._all_samples()) else {}

    def report(self, logs: dict[str, float]) -> None:
        if "loss" in logs or "train_loss" in logs:
            prefix = "" if "loss" in logs else "train_"
            logs.update({} if prefix else self.task.figures())
            if (rate := self._audio_rate.rate()) is not None:
                logs[f"{prefix}audio_seconds_per_second"] = sum(gather_object([rate]))
            logs.update({f"{prefix}padding": self._padding(), f"{prefix}graphs": len(self._shapes())})
            per_hour = 3600 * self.trainer.train_dataset.sampling_rate
            logs.update({f"{prefix}hours_{name}": count / per_hour for name, count in self._all_samples().items()})
            if prefix and self._feed:
                logger.info("The steps waited %.1f s for their batches.", self._feed.waited)

    def evaluate(self, stock: Callable[[], Any], loader: BucketLoader, prefix: str) -> Any:
        self._results, self._losses, started = [], [], time.perf_counter()
        with self.task.evaluating(), closing(loader.feed):
            output = stock()
        results, losses = dict(gather_object(self._results)), gather_object(self._losses)
        dataset, plan, kept = loader.speech, loader.plan, sorted(results)
        if not kept:
            raise UsageError("No evaluation clip could be decoded. Run optimum-gaudi check on the corpus.")
        metrics = {
            "loss": sum(loss for loss, _ in losses) / max(sum(terms for _, terms in losses), 1),
            **self.task.score(dataset.subset(kept), [results[clip] for clip in kept]),
            **self._scores_by_corpus(dataset, results),
            "samples": len(kept),
            "audio_seconds_per_second": plan.real_samples / dataset.sampling_rate / (time.perf_counter() - started),
            "padding": plan.padding,
            "graphs": len(plan.shapes),
        }
        output.metrics.update({f"{prefix}_{name}": value for name, value in metrics.items()})
        return output

    def predict(self, stock: Callable[..., Prediction], inputs: dict[str, Any], *options: Any) -> Prediction:
        """Keeps each clip's result on the host. The loop gets nothing, so it gathers and stores no logits."""
        if clips := [clip for clip in inputs["clips"].tolist() if clip != FILLER]:
            self._report_problems(self.trainer.callback_handler.eval_dataloader.speech, inputs)
        loss, outputs, _ = super().predict(stock, self._without_notes(inputs), False, ["hidden_states", "attentions"])
        with torch.no_grad():
            rows = zip(clips, self.task.read(outputs, inputs), strict=False)  # Filler comes last.
            self._results += (results := [each for each in rows if each[0] not in inputs.get("problems", ())])
        terms = unwrapped(self.trainer.model).count_loss_terms(inputs)
        self._losses.append((float(loss), len(results)) if terms is None else (float(loss) * terms, terms))
        return None, None, None

    def _dataset_of(self, batch: Mapping[str, Any]) -> SpeechDataset:
        """The one that a training batch's "clips" count in."""
        return self.trainer.train_dataset

    def _shapes(self) -> Sequence[Shape]:
        return self.plan.shapes

    def _padding(self) -> float:
        return self.plan.padding

    def _all_samples(self) -> dict[str, int]:
        """Of each corpus that has a name, trained on by all ranks."""
        return dict(sorted(sum(gather_object([self._samples]), Counter[str]()).items()))

    def _scores_by_corpus(self, dataset: SpeechDataset, results: Mapping[int, Any]) -> dict[str, float]:
        parts = by_corpus(dataset, sorted(results)) if self.task.scores_each_clip else {}
        return {
            f"{corpus}_{name}": value
            for corpus, kept in parts.items()
            for name, value in self.task.score(dataset.subset(kept), [results[clip] for clip in kept]).items()
        }

    def _may_pad(self, head: Any, inputs: Mapping[str, Any]) -> bool:
        return False

    def _without_notes(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {name: batch[name] for name in batch if name not in _NOTES} | dict(self.task.extra_inputs)

    def _loader(self, dataset: SpeechDataset, plan: BucketPlan, seed: int | None) -> BucketLoader:
        # Not prepared by accelerate: the sampler shards, and filler rows replace its repeated clips.
        sampler = BucketSampler(plan, seed, self.args.process_index)
        return BucketLoader(dataset, sampler, self._workers, pin_memory=self.args.dataloader_pin_memory)

    @property
    def _workers(self) -> int:
        """Beside a model on a CPU they would have little to do, and keep a copy of each weight that is updated."""
        usual = self.args.dataloader_num_workers or (0 if self.args.use_cpu else default_workers())
        return usual if self.args.workers is None else self.args.workers

    @cached_property
    def _corpus_digest(self) -> str:
        """Paths are no part of it, so a corpus may move."""
        dataset, digest = self.trainer.train_dataset, hashlib.sha256()
        for index, (clip, length) in enumerate(zip(dataset.clips, dataset.lengths, strict=True)):
            labels = [] if dataset.labels is None else list(dataset.labels[index])
            digest.update(ascii((clip.id, length, labels)).encode())
        return f"{len(dataset)} clips (digest {digest.hexdigest()[:12]})"

    def _report_problems(self, dataset: SpeechDataset, batch: Mapping[str, Any]) -> None:
        self._clips_met += int((batch["clips"] != FILLER).sum())
        for repair in batch.get("repairs", ()):
            self._warn_once(repair)
        for index, problem in batch.get("problems", {}).items():
            self.task.on_bad_clip(dataset.clips[index], problem)
            self._bad_clips_met += 1
            if self._bad_clips_met >= max(self._clips_met / 2, _TOLERATED_BAD_CLIPS):
                raise UsageError(
                    f"{self._bad_clips_met} of {self._clips_met} clips so far could not be read. {problem}"
                )

    def _warm_up(
        self, dataset: SpeechDataset, planned: Sequence[Shape], step: Callable[[Any], Any], training: bool
    ) -> None:
        shapes = [shape for shape in planned if (training, shape) not in self._warm_shapes]
        # DeepSpeed's backward also steps the optimizer, and FSDP's keeps state between calls.
        if shapes and not self.args.is_sharded and (runner := self.device.runner) and runner.plan.is_static:
            known = sum(phase == training for phase, _ in self._warm_shapes)
            if known + len(shapes) > runner.plan.max_graphs:  # Those of validation make room for the test split's.
                runner.drop_inference_graphs()
                self._warm_shapes, shapes = {each for each in self._warm_shapes if each[0]}, list(planned)
            self.trainer.model.train(training)
            warm_up(runner, shapes, dataset.filler_batch, step, training)
            self._warm_shapes |= {(training, shape) for shape in shapes}
