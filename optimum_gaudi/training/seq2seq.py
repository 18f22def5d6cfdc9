"""GaudiSeq2SeqTrainer and its arguments."""

from dataclasses import dataclass
from typing import Any

from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from .arguments import GaudiTrainingArguments
from .trainer import GaudiTrainer


@dataclass
class GaudiSeq2SeqTrainingArguments(GaudiTrainingArguments, Seq2SeqTrainingArguments):
    """GaudiTrainingArguments with the generation fields of transformers' Seq2SeqTrainingArguments."""


class GaudiSeq2SeqTrainer(GaudiTrainer, Seq2SeqTrainer):
    """GaudiTrainer with `predict_with_generate`. Whisper's decoding replays one graph per token."""

    arguments_class = GaudiSeq2SeqTrainingArguments

    def prediction_step(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        with self._device.generating():
            return super().prediction_step(*args, **kwargs)
