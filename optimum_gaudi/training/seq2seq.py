"""GaudiSeq2SeqTrainer and its arguments, and the bucketed trainer of the Whisper recipe."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from ..data.batching.loading import FILLER, SpeechDataset
from ..models.port import unwrapped
from ..models.whisper.prompts import prompt_for
from .arguments import GaudiTrainingArguments
from .batches.planned import BucketedTrainer
from .ctc import score_transcripts
from .trainer import GaudiTrainer


@dataclass
class GaudiSeq2SeqTrainingArguments(GaudiTrainingArguments, Seq2SeqTrainingArguments):
    """GaudiTrainingArguments with the generation fields of transformers' Seq2SeqTrainingArguments."""


class GaudiSeq2SeqTrainer(GaudiTrainer, Seq2SeqTrainer):
    """GaudiTrainer with `predict_with_generate`. Whisper's greedy decoding replays one graph per token."""

    arguments_class = GaudiSeq2SeqTrainingArguments

    def _predict(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None
    ) -> tuple[Any, Any, Any]:
        with _generating(self):
            return super()._predict(model, inputs, prediction_loss_only, ignore_keys)


class WhisperTrainer(BucketedTrainer):
    metric_names = ("wer", "cer")

    def _read(self, outputs: Any, batch: Mapping[str, Tensor]) -> list[str]:
        args, model, features = self.args, unwrapped(self.model), batch["input_features"]
        filler, limit = (
            (batch["clips"] == FILLER).tolist(),
            args.generation_max_length or model.config.max_target_positions,
        )
        with _generating(self):
            if args.is_sharded or (args.generation_num_beams or 1) > 1:
                options = {
                    "max_length": limit,
                    "num_beams": args.generation_num_beams or 1,
                    "synced_gpus": args.is_sharded,
                }
                # One call, or a rank that writes timestamps would decode again alone.
                rows = self.model.generate(
                    features.to(args.device), force_unique_generate_call=True, **options
                ).tolist()
            else:
                prompt = prompt_for(model.generation_config, None, None, False)
                _, rows = model.greedy(features, [prompt] * len(filler), len(prompt) + limit, False, filler)
        return [self.processing_class.tokenizer.decode(row, skip_special_tokens=True).strip() for row in rows]

    def _score(self, dataset: SpeechDataset, results: list[str]) -> dict[str, float]:
        return score_transcripts(dataset, results)


def _generating(trainer: GaudiTrainer) -> Any:
    """Generation follows the run's precision and graph flags."""
    runner, model = trainer._current_runner(), unwrapped(trainer.model)
    if runner and hasattr(type(model), "greedy"):
        model.greedy.graphs = runner.execution.replays_inference
    return torch.autocast(trainer.args.device.type, torch.bfloat16, enabled=bool(trainer.args.bf16))
