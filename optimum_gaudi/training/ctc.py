"""Evaluating a CTC model during training."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..data.batching.loading import SpeechDataset
from ..inference.scoring import error_rates
from ..log import logger
from ..models.port import unwrapped
from .batches.planned import BucketedTrainer

# Trained models give the blank half to four fifths of their frames.
_SUSPICIOUS_BLANK_SHARE = 0.99
_SAMPLES_SHOWN = 3


class _Heard(NamedTuple):
    text: str
    frames: int
    blanks: int


class CTCTrainer(BucketedTrainer):
    metric_names = ("wer", "cer", "blank_share")

    def __init__(self, *, ignored_characters: str = "", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._ignored = ignored_characters

    def _read(self, outputs: Tensor, batch: Mapping[str, Tensor]) -> list[_Heard]:
        model, tokenizer = unwrapped(self.model), self.processing_class.tokenizer
        frames = model.count_frames(batch["attention_mask"].sum(-1).tolist())
        rows = [ids[:count] for ids, count in zip(outputs.argmax(-1).tolist(), frames, strict=True)]
        return [_Heard(tokenizer.decode(ids), len(ids), ids.count(model.config.pad_token_id)) for ids in rows]

    def _score(self, dataset: SpeechDataset, results: list[_Heard]) -> dict[str, float]:
        scores = score_transcripts(dataset, [heard.text for heard in results], self._ignored)
        blank_share = sum(heard.blanks for heard in results) / max(sum(heard.frames for heard in results), 1)
        if blank_share >= _SUSPICIOUS_BLANK_SHARE and self.is_world_process_zero():
            logger.warning(
                "The model predicts the blank for %.1f%% of frames, so it writes next to nothing. A new CTC head "
                "does that for its first several hundred steps. If it lasts, lower --learning_rate, add "
                "--warmup_steps or --head_only_steps, and check that the transcripts belong to the audio.",
                100 * blank_share,
            )
        return scores | {"blank_share": blank_share}


def score_transcripts(dataset: SpeechDataset, texts: list[str], ignored: str = "") -> dict[str, float]:
    """WER and CER against the corpus's own text. A few evenly spaced clips go to the log."""
    clips: Any = dataset.clips
    for index in range(len(texts))[:: -(-len(texts) // _SAMPLES_SHOWN)]:
        logger.info("Sample %s: said %r, heard %r", clips[index].id, clips[index].text, texts[index])
    return error_rates([clip.text or "" for clip in clips], texts, ignored)
