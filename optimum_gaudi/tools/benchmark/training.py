"""The contenders in fine-tuning: a frozen feature encoder, and the precision and regularisation of `finetune`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCTC, AutoProcessor, PrinterCallback, Trainer, TrainingArguments

from ...adapter import restore_transformers
from ...backends import select_backend
from ...checkpoints import Checkpoint
from ...compat import accelerate_settings, drop_hub_kernels
from ...data.audio.waveforms import load, sample_count
from ...data.batching.buckets import Bucket, BucketPlan, plan_buckets
from ...data.batching.loading import SpeechDataset
from ...data.text.vocabulary import LabelEncoder
from ...data.utterance import Utterance
from ...recipes.ctc.arguments import ModelArguments
from ...training.arguments import GaudiTrainingArguments
from ...training.batches.planned import DEFAULT_BUCKETS, plan_dataset
from ...training.batches.task import Task
from ...training.trainer import trainer_for
from .workload import PADDED, PADDED_SECONDS, RATE, Contender, Workload, evenly_spaced

_PADDED_LABELS = 500


def _sample_of_epoch(workload: Workload) -> list[tuple[int, list[int]]]:
    """Evenly spaced steps of the whole corpus's bucket plan, as widths and clips.

    Planning the sample by itself would give each batch its own shape, and so less padding than a real run has.
    """
    clips, options = workload.clips, workload.options
    plan = plan_buckets([sample_count(clip, RATE) for clip in clips], options.batch_size, DEFAULT_BUCKETS)
    steps = [
        (bucket.shape.samples, bucket.members[first : first + options.batch_size].tolist())
        for bucket in plan.buckets
        for first in range(0, len(bucket.members), options.batch_size)
    ]
    return evenly_spaced(steps, options.steps)


def trained_clips(workload: Workload) -> list[Utterance]:
    return [workload.clips[index] for _, members in _sample_of_epoch(workload) for index in members]


@dataclass(frozen=True, kw_only=True)
class _SampledDataset(SpeechDataset):
    steps: list[tuple[int, list[int]]]

    def plan(self, rows: int, seconds: float | None, max_buckets: int, replicas: int = 1) -> BucketPlan:
        shape, buckets, first = super().plan(rows, None, 1).shapes[0], [], 0
        for width, members in self.steps:
            buckets.append(Bucket(shape._replace(samples=width), np.arange(first, first := first + len(members))))
        return BucketPlan(tuple(buckets), sum(self.lengths))


class _Training(Contender):
    _trainer: Any

    def __init__(self, workload: Workload) -> None:
        options = workload.options
        self._clips, self._processor = trained_clips(workload), AutoProcessor.from_pretrained(options.model)
        self._labels = [LabelEncoder(self._processor.tokenizer).encode(clip.text or "") for clip in self._clips]
        config = Checkpoint(options.model).config()
        config.update(ModelArguments(options.model).config_overrides())
        restore_transformers()
        self._model = AutoModelForCTC.from_pretrained(options.model, config=config)
        torch.nn.init.uniform_(self._model.base_model.masked_spec_embed)  # Published checkpoints lack it.
        self._model.freeze_feature_encoder()
        drop_hub_kernels(self._model)  # Or stock would not run on a card at all.
        self._arguments: dict[str, Any] = {
            "output_dir": str(workload.scratch),
            "per_device_train_batch_size": options.batch_size,
            "num_train_epochs": 1,
            "learning_rate": 1e-6,
            "bf16": select_backend(options.device).has_native_bf16(),
            "use_cpu": options.device == "cpu",
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "remove_unused_columns": False,
        }

    def warm_up(self) -> str:
        self._trainer.remove_callback(PrinterCallback)
        return super().warm_up()

    def run(self) -> None:
        self._trainer.train()


class _Ours(_Training):
    def __init__(self, workload: Workload, cuda_graphs: bool = False) -> None:
        super().__init__(workload)
        frontend = Checkpoint(workload.options.model).frontend(self._model.config)
        dataset = _SampledDataset(self._clips, frontend, self._labels, steps=_sample_of_epoch(workload))
        args = GaudiTrainingArguments(**self._arguments, cuda_graphs=cuda_graphs)
        self._trainer = trainer_for(Task(), args, model=self._model, train_dataset=dataset)

    def warm_up(self) -> str:
        super().warm_up()
        return f"{plan_dataset(self._trainer.train_dataset, self._trainer.args, True).padding:.0%} padding"


class _Stock(_Training):
    def __init__(self, workload: Workload, padded: bool) -> None:
        super().__init__(workload)
        self._padded, self._all = padded, 0
        if workload.options.device == "hpu":
            self._arguments["optim"] = "adamw_torch"
        with accelerate_settings(**self._arguments):
            args = TrainingArguments(**self._arguments)
            self._trainer = Trainer(self._model, args, self._collate, list(range(len(self._clips))))

    def warm_up(self) -> str:
        everything = self._trainer.train_dataset
        if self._padded:  # It has one shape.
            self._trainer.train_dataset = everything[: self._trainer.args.train_batch_size]
        super().warm_up()
        self._trainer.train_dataset = everything
        samples = len(everything) * PADDED_SECONDS * RATE if self._padded else self._all
        return f"{1 - sum(sample_count(clip, RATE) for clip in self._clips) / samples:.0%} padding"

    def _collate(self, indices: list[int]) -> dict[str, Any]:
        padding = PADDED if self._padded else {"padding": True}
        audio = [load(self._clips[index], RATE) for index in indices]
        batch = self._processor.feature_extractor(audio, sampling_rate=RATE, return_tensors="pt", **padding)
        rows = [torch.tensor(list(self._labels[index]), dtype=torch.int64) for index in indices]
        labels = pad_sequence(rows, batch_first=True, padding_value=-100)
        self._all += batch["input_values"].numel()
        spare = -labels.shape[1] % _PADDED_LABELS if self._padded else 0
        return {**batch, "labels": torch.nn.functional.pad(labels, (0, spare), value=-100)}


CONTENDERS: dict[str, Callable[[Workload], Contender]] = {
    "optimum_gaudi": _Ours,
    "optimum_gaudi, CUDA graphs": partial(_Ours, cuda_graphs=True),
    "stock Trainer, random batches": partial(_Stock, padded=False),
    "stock Trainer, padded to 20 s": partial(_Stock, padded=True),
}
