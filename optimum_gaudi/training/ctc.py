"""The trainer behind the CTC recipe: bucketed batches in, token ids out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..data.batching import FILLER, BucketLoader, BucketSampler, SpeechDataset
from ..data.buckets import BucketPlan, Shape, plan_buckets
from ..warm_up import warm_up
from .arguments import GaudiTrainingArguments
from .trainer import GaudiTrainer


class BucketedCTCTrainer(GaudiTrainer):
    """Trains on `SpeechDataset`s. `compute_metrics` gets what `token_ids_by_clip` reads."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Each batch goes to the host as it is. Concatenating on the device would make a new shape every time.
        self.args.eval_do_concat_batches, self.args.eval_accumulation_steps = False, 1
        self._clips_per_eval_batch = 1.0
        self._warm_eval_shapes: set[Shape] = set()

    def get_train_dataloader(self) -> BucketLoader:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return self._loader(self.train_dataset, self._train_batch_size, seed)

    def get_eval_dataloader(self, eval_dataset: SpeechDataset | None = None) -> BucketLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = self._loader(dataset, self.args.eval_batch_size, seed=None)
        self._clips_per_eval_batch = len(dataset) / (len(loader) * self.args.world_size)
        self._warm_up_evaluation(loader.plan)
        return loader

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        return super().training_step(model, _model_inputs(inputs), num_items_in_batch)

    def _predict(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None
    ) -> tuple[Any, Any, Any]:
        """The loss, the likeliest token per frame, and each row's clip in place of labels. No logits are kept."""
        loss, logits, _ = super()._predict(model, _model_inputs(inputs), False, ["hidden_states", "attentions"])
        clips = inputs["clips"]
        if self.model.config.ctc_loss_reduction == "mean":
            # The loop averages over batches, so one with filler rows must weigh less.
            loss = loss * (int((clips != FILLER).sum()) / self._clips_per_eval_batch)
        return loss, logits.argmax(-1), clips.to(logits.device)

    def _pads_batches(self, inputs: Mapping[str, Any]) -> bool:
        return False

    def _graph_budget(self) -> int:
        return bucket_budget(self.args)

    def _warm_up(self) -> None:
        # DeepSpeed's backward also steps the optimizer, and FSDP's keeps state between calls.
        if not self._backend.needs_static_shapes or self.args.is_sharded or not (runner := self._current_runner()):
            return

        def step(batch: dict[str, Tensor]) -> None:
            self.current_gradient_accumulation_steps = self.args.gradient_accumulation_steps
            self.model.zero_grad()
            # A later micro-batch adds to gradients that exist, which is another recipe.
            for _ in range(min(self.args.gradient_accumulation_steps, 2)):
                self.training_step(self.model_wrapped, batch)

        warm_up(runner, self.get_train_dataloader().plan.shapes, step, training=True)
        self.model.zero_grad()
        if self.eval_dataset is not None:
            self.get_eval_dataloader()

    def _warm_up_evaluation(self, plan: BucketPlan) -> None:
        shapes = set(plan.shapes) - self._warm_eval_shapes
        if (
            shapes
            and self._backend.needs_static_shapes
            and not self.args.is_sharded
            and (runner := self._current_runner())
        ):
            self.model.eval()  # Each training step switches back.
            warm_up(runner, shapes, lambda batch: self._predict(self.model, batch, False, None), training=False)
            self._warm_eval_shapes |= shapes

    def _loader(self, dataset: SpeechDataset, rows: int, seed: int | None) -> BucketLoader:
        # Not prepared by accelerate: the sampler shards, and filler rows replace its repeated clips.
        args = self.args
        return BucketLoader(
            dataset,
            BucketSampler(plan_dataset(dataset, rows, bucket_budget(args), args.world_size), seed, args.process_index),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers and seed is not None,
            prefetch_factor=args.dataloader_prefetch_factor,
        )


def bucket_budget(args: GaudiTrainingArguments) -> int:
    """No more buckets than may have a graph."""
    return min(args.num_buckets, args.max_hpu_graphs or args.num_buckets)


def plan_dataset(dataset: SpeechDataset, rows: int, max_buckets: int, replicas: int) -> BucketPlan:
    label_lengths = [max(len(labels), 1) for labels in dataset.labels or ()]
    return plan_buckets(dataset.lengths(), rows, max_buckets, label_lengths=label_lengths, replicas=replicas)


def token_ids_by_clip(predictions: Sequence[np.ndarray], clips: Sequence[np.ndarray]) -> list[list[int]]:
    """The evaluation loop's batches as one row of token ids per clip, in the dataset's order."""
    rows = {
        int(clip): ids.tolist()
        for batch_ids, batch_clips in zip(predictions, clips, strict=True)
        for ids, clip in zip(batch_ids, batch_clips, strict=True)
        if clip != FILLER
    }
    return [rows[clip] for clip in range(len(rows))]


def _model_inputs(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if name != "clips"}
