"""The model and data flags of CTC fine-tuning, named as in optimum-habana's example."""

import re
from dataclasses import dataclass, field
from typing import Any

from ...errors import UsageError, check_at_least, check_probabilities
from ...training.setup.fields import option, switch
from ..arguments import TranscribedCorpusArguments
from ..lora import LoraArguments

_DROPOUTS = [f"{place}_dropout" for place in ("attention", "activation", "feat_proj", "hidden", "final")]
_PROBABILITIES = (*_DROPOUTS, "layerdrop", "mask_time_prob", "mask_feature_prob")
_OTHER_CONFIG_FLAGS = ("ctc_loss_reduction", "ctc_zero_infinity", "add_adapter", "adapter_attn_dim")
_SPAN_LENGTHS = ("mask_time_length", "mask_feature_length")


@dataclass
class ModelArguments(LoraArguments):
    model_name_or_path: str = field(metadata={"help": "A checkpoint folder, or a name on the Hugging Face Hub."})
    tokenizer_name_or_path: str | None = option(None, "Take the vocabulary from here instead.")
    vocabulary: str = option(
        "auto",
        "auto keeps the checkpoint's, or builds one if it has none; build always makes one from the training text.",
        choices=["auto", "build"],
    )
    cache_dir: str | None = option(None, "Where to keep downloaded models.")
    freeze_feature_encoder: bool = option(True, "Leave the convolutional feature encoder as it is.")
    attention_dropout: float = option(0.0, "Dropout on attention probabilities.")
    activation_dropout: float = option(0.0, "Dropout inside the feed-forward layers.")
    feat_proj_dropout: float = option(0.0, "Dropout on the projected features.")
    hidden_dropout: float = option(0.0, "Dropout on each sub-layer's output.")
    final_dropout: float = option(0.0, "Dropout before the CTC head.")
    layerdrop: float = option(0.0, "Probability of dropping a transformer layer for one step.")
    mask_time_prob: float = option(0.05, "SpecAugment: about this share of frames is masked.")
    mask_time_length: int = option(10, "SpecAugment: frames per masked span.")
    mask_feature_prob: float = option(0.0, "SpecAugment: about this share of features is masked.")
    mask_feature_length: int = option(10, "SpecAugment: features per masked span.")
    ctc_loss_reduction: str = option("mean", "How the clips' losses combine.", choices=["mean", "sum"])
    ctc_zero_infinity: bool = option(False, "Count the loss of a clip that cannot be aligned as 0.")
    add_adapter: bool | None = switch("Add a convolutional adapter after the encoder. Default: as it is.")
    target_language: str | None = option(None, "Train only this language's attention adapters and head, as MMS does.")
    adapter_attn_dim: int | None = option(None, "The width of the attention adapters, for a checkpoint without any.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_probabilities(self, *_PROBABILITIES)
        check_at_least(1, self, *_SPAN_LENGTHS)
        if self.target_language is not None and (self.lora_rank or not re.fullmatch(r"[\w-]+", self.target_language)):
            raise UsageError("--target_language takes a code such as tur, and no --lora_rank. Correct or drop one.")

    def config_overrides(self) -> dict[str, Any]:
        names = (*_PROBABILITIES, *_SPAN_LENGTHS, *_OTHER_CONFIG_FLAGS)
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclass
class DataArguments(TranscribedCorpusArguments):
    chars_to_ignore: list[str] | None = option(None, "Characters to delete from every transcript.")
    eval_metrics: list[str] = field(
        default_factory=lambda: ["wer"], metadata={"help": "wer or cer. Both are always reported."}
    )
    unk_token: str = option("[UNK]", "The unknown token of a built vocabulary.")
    pad_token: str = option("[PAD]", "The blank of a built vocabulary.")
    word_delimiter_token: str = option("|", "The space of a built vocabulary.")
    phoneme_language: str | None = option(None, "Not supported: write the transcripts as phonemes beforehand.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.phoneme_language is not None:
            raise UsageError("--phoneme_language is not supported. Write the transcripts as phonemes beforehand.")
        if unknown := sorted(set(self.eval_metrics) - {"wer", "cer"}):
            raise UsageError(f"Unknown metric {unknown[0]!r} in --eval_metrics. Choose wer or cer.")

    @property
    def ignored_characters(self) -> str:
        return "".join(self.chars_to_ignore or ()).replace(" ", "")
