"""Word and character error rates, and the text normalisation behind them."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jiwer
import regex

from ...errors import UsageError
from .casing import lower
from .spelling import UNSPACED, join_words
from .vocabulary import clean

NORMALIZATIONS = {
    "standard": "NFKC, case-folded, no punctuation but apostrophes in words; in unspaced scripts a character is a word",
    "english": "Whisper's English normaliser, as in published figures",
    "none": "NFC and single spaces only",
}
Normalization = str | Callable[[str], str]
"""The name of one of our own, or another's function."""
# Joiners stay: Persian and Indic spelling depend on them. The dot is what case folding leaves of a Turkish capital I.
_INVISIBLE = regex.compile(r"(?![\u200b-\u200d])\p{Cf}|(?<=i)\u0307")
_SEPARATOR = regex.compile(r"(?!')\p{P}|[|\u200b]")
_LOOSE_APOSTROPHE = regex.compile(r"(?<!\S)'+|'+(?!\S)")
_UNSPACED_CHARACTER = regex.compile(rf"{UNSPACED}\p{{M}}*")


def normalize_text(
    text: str, ignored: str = "", normalization: Normalization = "standard", language: str | None = None
) -> str:
    """`text` with one space between words. Accents and vowel signs are letters, and stay."""
    if callable(normalization):
        return " ".join(normalization(text).split())
    if normalization == "none":
        return " ".join(unicodedata.normalize("NFC", text).split())
    folded = unicodedata.normalize(
        "NFKC", lower(unicodedata.normalize("NFKC", clean(text, ignored)), language).casefold()
    )
    spaced = _UNSPACED_CHARACTER.sub(r" \g<0> ", _SEPARATOR.sub(" ", _INVISIBLE.sub("", folded)))
    return " ".join(_LOOSE_APOSTROPHE.sub("", spaced).split())


@dataclass(frozen=True, slots=True)
class Score:
    """One clip's errors. Both texts are normalised."""

    reference: str
    hypothesis: str
    substitutions: int
    deletions: int
    insertions: int
    words: int
    character_errors: int
    characters: int

    @classmethod
    def of(
        cls,
        reference: str,
        hypothesis: str,
        ignored: str = "",
        normalization: Normalization = "standard",
        language: str | None = None,
    ) -> "Score":
        texts = [normalize_text(text, ignored, normalization, language) for text in (reference, hypothesis)]
        letters = [join_words([text]) for text in texts] if normalization == "standard" else texts
        by_word, by_letter = jiwer.process_words(*texts), jiwer.process_characters(*letters)
        edits = (by_word.substitutions, by_word.deletions, by_word.insertions)
        letter_errors = by_letter.substitutions + by_letter.deletions + by_letter.insertions
        return cls(texts[0], texts[1], *edits, len(texts[0].split()), letter_errors, len(letters[0]))

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    def aligned(self) -> str:
        """The two texts one above the other, with each edit marked."""
        output = jiwer.process_words(self.reference, self.hypothesis)
        picture = jiwer.visualize_alignment(output, show_measures=False, skip_correct=False, line_width=110)
        return "\n".join(line.rstrip() for line in picture.splitlines() if line.strip() and not line.startswith("==="))


def totals(scores: Sequence[Score]) -> dict[str, Any]:
    """Corpus-level "wer" and "cer" as fractions, and the counts behind the first."""

    def total(name: str) -> int:
        return sum(getattr(score, name) for score in scores)

    if not total("words"):
        raise UsageError("Every reference transcript is empty, so there is no error rate. Check the text column.")
    rates = {"wer": total("errors") / total("words"), "cer": total("character_errors") / total("characters")}
    return rates | {name: total(name) for name in ("substitutions", "deletions", "insertions", "words")}


def error_rates(
    references: Sequence[str], hypotheses: Sequence[str], ignored: str = "", languages: Sequence[str | None] = ()
) -> dict[str, float]:
    """`references` are the corpus's own text, never decoded labels."""
    rows = zip(references, hypotheses, languages or [None] * len(references), strict=True)
    result = totals([Score.of(said, written, ignored, language=language) for said, written, language in rows])
    return {name: result[name] for name in ("wer", "cer")}
