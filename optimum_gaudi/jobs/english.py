"""Whisper's English normaliser, under which most published error rates are counted."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from ..checkpoints import Checkpoint
from ..errors import UsageError

_SPELLINGS, _PUBLISHED_WITH = "normalizer.json", "openai/whisper-tiny"


def english_normalizer(models: Sequence[str]) -> Callable[[str], str]:
    """Its table of British spellings comes with every Whisper checkpoint: the first of `models`, else the Hub's."""
    for name in (*models, _PUBLISHED_WITH):
        with suppress(UsageError, ValueError):
            if path := Checkpoint(name).locate(_SPELLINGS):
                return EnglishTextNormalizer(json.loads(Path(path).read_bytes()))
    raise UsageError(
        f"--normalization english needs Whisper's {_SPELLINGS}, and the Hub did not supply it. "
        f"Copy it from {_PUBLISHED_WITH} into the model's folder."
    )
