"""The model and data flags of CTC fine-tuning, named as in optimum-habana's example."""

import re
from dataclasses import dataclass, field
from typing import Any

from ...errors import UsageError
from ...training.setup.fields import option, switch
from ..arguments import TranscribedCorpusArguments
from ..encoder_arguments import EncoderArguments

_OTHER_CONFIG_FLAGS = ("ctc_loss_reduction", "ctc_zero_infinity", "add_adapter", "adapter_attn_dim")


@dataclass
class ModelArguments(EncoderArguments):
    tokenizer_name_or_path: str | None = option(None, "Take the vocabulary from here instead.")
    vocabulary: str = option(
        "auto",
        "auto keeps the checkpoint's, or builds one if it has none; build always makes one from the training text.",
        choices=["auto", "build"],
    )
    ctc_loss_reduction: str = option("mean", "How the clips' losses combine.", choices=["mean", "sum"])
    ctc_zero_infinity: bool = option(False, "Count the loss of a clip that cannot be aligned as 0.")
    add_adapter: bool | None = switch("Add a convolutional adapter after the encoder. Default: as it is.")
    target_language: str | None = option(None, "Train only this language's attention adapters and head, as MMS does.")
    adapter_attn_dim: int | None = option(None, "The width of the attention adapters, for a checkpoint without any.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_language is not None and (self.lora_rank or not re.fullmatch(r"[\w-]+", self.target_language)):
            raise UsageError("--target_language takes a code such as tur, and no --lora_rank. Correct or drop one.")

    def config_overrides(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _OTHER_CONFIG_FLAGS if getattr(self, name) is not None}
        return super().config_overrides() | own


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
