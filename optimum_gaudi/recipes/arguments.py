"""The corpus flags that all training recipes share, named as in optimum-habana's examples."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from ..data.corpora.corpus import ReadOptions
from ..errors import UsageError, check_at_least
from ..training.setup.fields import option, switch
from .augmenting import AugmentationArguments

CORPUS_HELP = "A corpus folder, a manifest, tar shards, a URL, or a name on the Hugging Face Hub. It may be repeated."
REPEATABLE = {"nargs": "+", "action": "extend"}


@dataclass(kw_only=True)
class CorpusArguments:
    dataset_name: str = field(metadata={"help": CORPUS_HELP, **REPEATABLE})
    dataset_weights: list[float] | None = option(None, "Each corpus's share of the audio. Default: by its size.")
    streaming: bool | None = switch("Read the corpus while training. Default: for tar shards and URLs.")
    shuffle_buffer_size: int = option(2000, "When streaming, the clips that each rank shuffles and batches together.")
    allowed_stores: list[str] | None = option(None, "Other stores that a manifest may name, as s3://bucket.")
    validation_split_percentage: float | None = option(None, "Hold out this share: whole speakers, else recordings.")
    dataset_dir: str | None = option(None, "Read the corpus from this folder instead.")
    dataset_config_name: str | None = option(None, "A Hub dataset's configuration; for LibriSpeech, clean or other.")
    train_split_name: str | None = option(
        None, "A split, several joined with +, or all. Default: train, or the only one."
    )
    eval_split_name: str | None = option(
        None, "For every score. Default: validation during training, and test at its end."
    )
    audio_column_name: str | None = option(None, "Default: file_name, audio_filepath, audio or path.")
    audio_root: str | None = option(None, "Where the audio is now, if the manifest's paths are another machine's.")
    channel: int | None = option(None, "Use only this channel, counted from 0. Default: their mean.")
    encoding: str | None = option(None, "Of manifests and transcripts, such as cp1250. Default: detected.")
    layout: str | None = option(None, "Read a folder in this layout, where it is in several. Default: detected.")
    max_train_samples: int | None = option(None, "Train on the first so many clips only.")
    max_eval_samples: int | None = option(None, "Evaluate on the first so many clips only.")
    trust_manifest_durations: bool = option(False, "Plan from the manifest's durations, and open no file in advance.")
    preprocessing_only: bool = option(False, "Check the corpus, report its buckets, and stop.")
    preprocessing_num_workers: int | None = option(
        None, "Processes that read the audio files' headers. Default: one per core."
    )
    overwrite_cache: bool = option(False, "No effect: no decoded audio is cached.")
    token: str | None = option(None, "A Hugging Face access token, for private models and datasets.")
    trust_remote_code: bool = option(False, "No effect: no code from the Hub is run.")

    def __post_init__(self) -> None:
        check_at_least(
            1, self, "max_train_samples", "max_eval_samples", "preprocessing_num_workers", "shuffle_buffer_size"
        )
        if not 0 <= (self.validation_split_percentage or 0) <= 50:
            raise UsageError("--validation_split_percentage is out of range. Choose from 0 to 50.")
        if self.dataset_dir is not None and len(_listed(self.dataset_name)) > 1:
            raise UsageError("--dataset_dir stands for one corpus. With several, give each folder as --dataset_name.")
        if (weights := self.dataset_weights) is not None:
            if len(weights := _listed(weights)) != len(self.sources):
                raise UsageError(
                    f"--dataset_weights has {len(weights)} values for {len(self.sources)} corpora. "
                    "Give one for each --dataset_name, in their order."
                )
            if not all(isinstance(each, Real) and 0 < float(each) < math.inf for each in weights):
                raise UsageError(f"--dataset_weights is {weights}. Give numbers above 0, or leave a corpus out.")

    @property
    def sources(self) -> list[Any]:
        return _listed(self.dataset_name if self.dataset_dir is None else self.dataset_dir)

    def read_options(self, **more: Any) -> ReadOptions:
        return ReadOptions(
            audio_column=self.audio_column_name,
            audio_root=self.audio_root,
            channel=self.channel,
            encoding=self.encoding,
            layout=self.layout,
            hub_config=self.dataset_config_name,
            token=self.token,
            **more,
        )


@dataclass(kw_only=True)
class TranscribedCorpusArguments(CorpusArguments, AugmentationArguments):
    text_column_name: str | None = option(None, "Default: text, sentence, transcription or transcript.")
    max_duration_in_seconds: float | None = option(None, "Leave longer clips out of training. Default: 40; Whisper 30.")
    min_duration_in_seconds: float = option(0.0, "Leave shorter clips out of training.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_augmentation()

    def read_options(self, **more: Any) -> ReadOptions:
        return super().read_options(text_column=self.text_column_name, **more)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
