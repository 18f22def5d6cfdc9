"""CTC fine-tuning."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor

from ...checkpoints import Checkpoint
from ...compat import adapter_weights
from ...data.audio.waveforms import sample_count
from ...data.batching.loading import SpeechDataset
from ...data.corpora.screening import Finding
from ...data.text.casing import lower
from ...data.text.subwords import text_of
from ...data.text.vocabulary import LabelEncoder, clean
from ...data.utterance import Utterance
from ...errors import UsageError
from ...log import logger
from ...models.frontend import Frontend
from ...training.arguments import GaudiTrainingArguments
from ..clips import Clips
from ..limits import FULL_BATCH_SECONDS, limit_durations
from ..masking import spare_short_clips
from ..recipe import Labels, Recipe, score_transcripts
from .arguments import DataArguments, ModelArguments
from .model import leave_out_unspelled, load_model

# Trained models give the blank half to four fifths of their frames.
_SUSPICIOUS_BLANK_SHARE = 0.99


class _Hypothesis(NamedTuple):
    text: str
    frames: int
    blanks: int


class CTCRecipe(Recipe):
    arguments = (ModelArguments, DataArguments, GaudiTrainingArguments)
    defaults = MappingProxyType({"logging_steps": 25, "metric_for_best_model": "wer"})
    metric_names = ("wer", "cer", "blank_share")
    pipeline = "automatic-speech-recognition"

    def build(self, clips: Clips) -> None:
        if self.model_args.target_language and self.args.is_sharded:
            raise UsageError(
                "--target_language cannot be used with FSDP or DeepSpeed. Use DDP: there is little to shard."
            )
        self.frontend = self.checkpoint.frontend(self.checkpoint.config("ctc"))
        self.limit(clips)
        self.model, self._encoder = load_model(self.checkpoint, clips, self.model_args, self.data_args, self.output)
        self.frontend = self.checkpoint.frontend(self.model.config)
        self.processor = self.frontend.processor(self._encoder.tokenizer)
        spare_short_clips(self.model.config, clips, self.frontend)

    def limit(self, clips: Clips) -> None:
        limit_durations(clips, self.data_args, self.frontend)

    def leave_out_unspelled(self, clips: Clips) -> None:
        leave_out_unspelled(clips, self._encoder)

    def dataset(self, clips: list[Utterance], labels: Labels) -> SpeechDataset:
        has_default_limit = self.data_args.max_duration_in_seconds is None and self.rules > 1
        return replace(
            super().dataset(clips, labels), seconds_per_row=FULL_BATCH_SECONDS if has_default_limit else None
        )

    def label(self, clips: Sequence[Utterance]) -> Labels:
        return [self._encoder.encode(clip.text or "", clip.language) for clip in clips]

    @staticmethod
    def draft_labels(checkpoint: Checkpoint | None, clips: Sequence[Utterance]) -> Labels:
        if checkpoint is not None and checkpoint.has_vocabulary():
            encoder = LabelEncoder(checkpoint.tokenizer())
            return [encoder.encode(clip.text or "", clip.language) for clip in clips]
        # A built vocabulary has a token per character.
        return [list(map(ord, lower(clean(clip.text or "", ""), clip.language))) for clip in clips]

    @staticmethod
    def misfits(clips: Sequence[Utterance], labels: Labels, frontend: Frontend) -> Iterator[Finding]:
        # A header's length may be one sample more than the decoder returns.
        counts = frontend.count_frames([sample_count(clip, frontend.sampling_rate) - 1 for clip in clips])
        for clip, ids, frames in zip(clips, labels, counts, strict=True):
            if frames <= 2 * len(ids) and frames < (needed := _frames_for(ids)):
                detail = f"It has {frames} frames, and its text needs {needed}."
                yield Finding(clip, "too short for their transcript", detail)

    def suits(self, dataset: SpeechDataset, speed: float) -> Sequence[bool]:
        pairs = zip(dataset.frames_at(speed), dataset.labels or (), strict=True)
        return [frames > 2 * len(ids) or frames >= _frames_for(ids) for frames, ids in pairs]

    def read(self, outputs: Tensor, batch: Mapping[str, Tensor]) -> list[_Hypothesis]:
        frames, blank = self.model.frames_in(batch).tolist(), self.model.config.pad_token_id
        rows = [ids[:count] for ids, count in zip(outputs.argmax(-1).tolist(), frames, strict=True)]
        return [_Hypothesis(text_of(self._encoder.tokenizer, ids), len(ids), ids.count(blank)) for ids in rows]

    def score(self, dataset: SpeechDataset, results: list[_Hypothesis]) -> dict[str, float]:
        clips: Any = dataset.clips
        texts = [
            self._encoder.spaced_like(clip.text or "", each.text) for clip, each in zip(clips, results, strict=True)
        ]
        scores = score_transcripts(dataset, texts, self._encoder.ignored, self.model_args.target_language)
        blank_share = sum(each.blanks for each in results) / max(sum(each.frames for each in results), 1)
        if blank_share >= _SUSPICIOUS_BLANK_SHARE and self.args.process_index == 0:
            logger.warning(
                "The model predicts the blank for %.1f%% of frames, so it writes next to nothing. A new CTC head "
                "does that for its first several hundred steps. If it lasts, lower --learning_rate, add "
                "--warmup_steps or --head_only_steps, and check that the transcripts belong to the audio.",
                100 * blank_share,
            )
        return scores | {"blank_share": blank_share}

    def save_extras(self, folder: Path) -> None:
        super().save_extras(folder)
        if language := self.model_args.target_language:  # The file that `load_adapter` reads.
            weights = {name: each.detach().cpu() for name, each in adapter_weights(self.model).items()}
            save_file(weights, folder / f"adapter.{language}.safetensors", {"format": "pt"})


RECIPE = CTCRecipe


def _frames_for(ids: Sequence[int]) -> int:
    """Each token takes a frame, and two equal neighbours a blank between them."""
    return max(len(ids) + sum(map(operator.eq, ids, ids[1:])), 1)
