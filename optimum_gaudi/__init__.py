"""Hugging Face speech models on static graphs, for Intel Gaudi and every other device.

The names below load on first use, so that importing the package imports neither torch nor the
Gaudi bridge, whose mode is fixed by the environment at that moment.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__

if TYPE_CHECKING:
    from .adapter import adapt_model, adapt_transformers_to_gaudi, restore_transformers
    from .api import align, evaluate, finetune, transcribe
    from .data.audio.decoders import AudioError
    from .inference.transcriber import Transcriber
    from .inference.transcript import Segment, Transcript, Word
    from .training.arguments import GaudiTrainingArguments
    from .training.config import GaudiConfig
    from .training.seq2seq import GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments
    from .training.trainer import GaudiTrainer

__all__ = [
    "AudioError",
    "GaudiConfig",
    "GaudiSeq2SeqTrainer",
    "GaudiSeq2SeqTrainingArguments",
    "GaudiTrainer",
    "GaudiTrainingArguments",
    "Segment",
    "Transcriber",
    "Transcript",
    "Word",
    "__version__",
    "adapt_model",
    "adapt_transformers_to_gaudi",
    "align",
    "evaluate",
    "finetune",
    "restore_transformers",
    "transcribe",
]

_HOMES = {
    "AudioError": ".data.audio.decoders",
    "GaudiConfig": ".training.config",
    "GaudiSeq2SeqTrainer": ".training.seq2seq",
    "GaudiSeq2SeqTrainingArguments": ".training.seq2seq",
    "GaudiTrainer": ".training.trainer",
    "GaudiTrainingArguments": ".training.arguments",
    "Segment": ".inference.transcript",
    "Transcriber": ".inference.transcriber",
    "Transcript": ".inference.transcript",
    "Word": ".inference.transcript",
    "adapt_model": ".adapter",
    "adapt_transformers_to_gaudi": ".adapter",
    "align": ".api",
    "evaluate": ".api",
    "finetune": ".api",
    "restore_transformers": ".adapter",
    "transcribe": ".api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
