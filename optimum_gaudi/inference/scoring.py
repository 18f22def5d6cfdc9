"""Word and character error rates."""

import re
import unicodedata
from collections.abc import Sequence

import jiwer

from ..data.vocabulary import clean, is_punctuation
from ..errors import UsageError

_LOOSE_APOSTROPHE = re.compile(r"(?<!\S)'+|'+(?!\S)")


def normalize_text(text: str, ignored: str = "") -> str:
    """NFC, case-folded, and without punctuation other than an apostrophe inside a word."""
    folded = unicodedata.normalize("NFC", clean(text, ignored).casefold())
    spaced = "".join(" " if is_punctuation(character) and character != "'" else character for character in folded)
    return " ".join(_LOOSE_APOSTROPHE.sub("", spaced).split())


def error_rates(references: Sequence[str], hypotheses: Sequence[str], ignored: str = "") -> dict[str, float]:
    """Corpus-level "wer" and "cer" as fractions. `references` are the corpus's own text, never decoded labels."""
    expected = [normalize_text(text, ignored) for text in references]
    if not any(expected):
        raise UsageError("Every reference transcript is empty, so there is no error rate. Check the text column.")
    heard = [normalize_text(text, ignored) for text in hypotheses]
    return {"wer": float(jiwer.wer(expected, heard)), "cer": float(jiwer.cer(expected, heard))}
