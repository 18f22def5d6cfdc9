"""The contenders in fine-tuning: a frozen feature encoder, and the precision and regularisation of `finetune`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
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
from ...training.batches.planned import DEFAULT_BUCKETS
from ...training.ctc import CTCTrainer
from .setting import PADDED_SECONDS, RATE, Contender, Course, Setting, evenly_spaced

_PADDED_LABELS = 500


def sample_of_epoch(clips: Sequence[Utterance], setting: Setting) -> list[tuple[int, list[int]]]:
    """Evenly spaced steps of the whole corpus's bucket plan, as widths and clips.

    Planning the sample by itself would give each batch its own shape, and so less padding than a real run has.
    """
    plan = plan_buckets([sample_count(clip, RATE) for clip in clips], setting.batch_size, DEFAULT_BUCKETS)
    steps = [
        (bucket.shape.samples, bucket.members[first : first + setting.batch_size].tolist())
        for bucket in plan.buckets
        for first in range(0, len(bucket.members), setting.batch_size)
    ]
    return evenly_spaced(steps, setting.steps)


def trained_clips(course: Course) -> list[Utterance]:
    return [course.clips[index] for _, members in sample_of_epoch(course.clips, course.setting) for index in members]


@dataclass(frozen=True, kw_only=True)
class _SampledDataset(SpeechDataset):
    steps: list[tuple[int, list[int]]]

    def plan(self, rows: int | None, max_buckets: int, replicas: int, max_samples: int | None) -> BucketPlan:
        shape, buckets, first = super().plan(rows, 1, 1, None).shapes[0], [], 0
        for width, members in self.steps:
            buckets.append(Bucket(shape._replace(samples=width), np.arange(first, first := first + len(members))))
        return BucketPlan(tuple(buckets), sum(self.lengths))


class _Training:
    _trainer: Any

    def __init__(self, course: Course) -> None:
        setting = course.setting
        self._clips, self._processor = trained_clips(course), AutoProcessor.from_pretrained(setting.model)
        self._labels = [LabelEncoder(self._processor.tokenizer).encode(clip.text or "") for clip in self._clips]
        config = Checkpoint(setting.model).config()
        config.update(ModelArguments(setting.model).config_overrides())
        restore_transformers()
        self._model = AutoModelForCTC.from_pretrained(setting.model, config=config)
        torch.nn.init.uniform_(self._model.base_model.masked_spec_embed)  # Published checkpoints lack it.
        self._model.freeze_feature_encoder()
        drop_hub_kernels(self._model)  # Or stock would not run on a card at all.
        self._arguments: dict[str, Any] = {
            "output_dir": str(course.scratch),
            "per_device_train_batch_size": setting.batch_size,
            "num_train_epochs": 1,
            "learning_rate": 1e-6,
            "bf16": select_backend(setting.device).has_native_bf16(),
            "use_cpu": setting.device == "cpu",
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "remove_unused_columns": False,
        }

    def warm_up(self) -> str:
        self._trainer.remove_callback(PrinterCallback)
        self.run()
        return ""

    def run(self) -> None:
        self._trainer.train()


class _Ours(_Training):
    def __init__(self, course: Course, cuda_graphs: bool = False) -> None:
        super().__init__(course)
        steps, normalizes = (
            sample_of_epoch(course.clips, course.setting),
            self._processor.feature_extractor.do_normalize,
        )
        dataset = _SampledDataset(self._clips, RATE, normalizes, self._labels, steps=steps)
        self._trainer = CTCTrainer(
            model=self._model,
            args=GaudiTrainingArguments(**self._arguments, cuda_graphs=cuda_graphs),
            train_dataset=dataset,
        )

    def warm_up(self) -> str:
        super().warm_up()
        self._trainer._warm_up = lambda: None  # Its graphs are kept.
        return f"{self._trainer._training_plan.padding:.0%} padding"


class _Stock(_Training):
    def __init__(self, course: Course, padded: bool) -> None:
        super().__init__(course)
        self._padded, self._all = padded, 0
        with accelerate_settings(
            SimpleNamespace(
                bf16=self._arguments["bf16"], fp16=False, torch_compile_backend=None, torch_compile_mode=None
            )
        ):
            args = TrainingArguments(
                **self._arguments, **({"optim": "adamw_torch"} if course.setting.device == "hpu" else {})
            )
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
        padding = {"padding": "max_length", "max_length": PADDED_SECONDS * RATE} if self._padded else {"padding": True}
        audio = [load(self._clips[index], RATE) for index in indices]
        batch = self._processor.feature_extractor(audio, sampling_rate=RATE, return_tensors="pt", **padding)
        rows = [torch.tensor(list(self._labels[index]), dtype=torch.int64) for index in indices]
        labels = pad_sequence(rows, batch_first=True, padding_value=-100)
        self._all += batch["input_values"].numel()
        return {
            **batch,
            "labels": torch.nn.functional.pad(
                labels, (0, -labels.shape[1] % _PADDED_LABELS * self._padded), value=-100
            ),
        }


CONTENDERS: dict[str, Callable[[Course], Contender]] = {
    "optimum_gaudi": _Ours,
    "optimum_gaudi, CUDA graphs": partial(_Ours, cuda_graphs=True),
    "stock Trainer, random batches": partial(_Stock, padded=False),
    "stock Trainer, padded to 20 s": partial(_Stock, padded=True),
}
