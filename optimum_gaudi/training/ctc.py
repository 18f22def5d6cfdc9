"""The trainer behind the CTC recipe: bucketed batches in, token ids out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..data.batching import FILLER, BucketLoader, BucketSampler, SpeechDataset
from ..data.buckets import BucketPlan, plan_buckets
from .trainer import GaudiTrainer


class BucketedCTCTrainer(GaudiTrainer):
    """Trains on `SpeechDataset`s. `compute_metrics` gets what `token_ids_by_clip` reads."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Each batch goes to the host as it is. Concatenating on the device would make a new shape every time.
        self.args.eval_do_concat_batches, self.args.eval_accumulation_steps = False, 1
        self._clips_per_eval_batch = 1.0

    def get_train_dataloader(self) -> BucketLoader:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return self._loader(self.train_dataset, self._train_batch_size, seed)

    def get_eval_dataloader(self, eval_dataset: SpeechDataset | None = None) -> BucketLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = self._loader(dataset, self.args.eval_batch_size, seed=None)
        self._clips_per_eval_batch = len(dataset) / (len(loader) * self.args.world_size)
        return loader

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        return super().training_step(model, _model_inputs(inputs), num_items_in_batch)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """The loss, the likeliest token per frame, and each row's clip in place of labels. No logits are kept."""
        loss, logits, _ = super().prediction_step(model, _model_inputs(inputs), False, ["hidden_states", "attentions"])
        clips = inputs["clips"]
        if self.model.config.ctc_loss_reduction == "mean":
            # The loop averages over batches, so one with filler rows must weigh less.
            loss = loss * (int((clips != FILLER).sum()) / self._clips_per_eval_batch)
        return loss, logits.argmax(-1), clips.to(logits.device)

    def _loader(self, dataset: SpeechDataset, rows: int, seed: int | None) -> BucketLoader:
        # Not prepared by accelerate: the sampler shards, and filler rows replace its repeated clips.
        args = self.args
        return BucketLoader(
            dataset,
            BucketSampler(plan_dataset(dataset, rows, args.num_buckets, args.world_size), seed, args.process_index),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers and seed is not None,
            prefetch_factor=args.dataloader_prefetch_factor,
        )


def plan_dataset(dataset: SpeechDataset, rows: int, max_buckets: int, replicas: int) -> BucketPlan:
    label_lengths = [len(labels) for labels in dataset.labels or ()]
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
