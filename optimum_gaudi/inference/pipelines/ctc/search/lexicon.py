"""A language model, by the spellings of one vocabulary."""

import json
import os
import unicodedata
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .....checkpoints import Checkpoint
from .....data.ngrams.arpa import ArpaModel
from .....data.ngrams.binary import MAGIC, open_binary
from .....data.text.casing import lower
from .....data.text.spelling import Spelling
from .....errors import UsageError, some_of
from ....options import DecodingOptions

AUTO = "auto"
_MARKS = ("<s>", "</s>", "<unk>", "<UNK>")
_LEAST_SHARE = 0.5


def _locate_model(lm: Any, checkpoint: Checkpoint) -> Path:
    """`lm` is a file, or "auto" for the one that `Wav2Vec2ProcessorWithLM` saved with the checkpoint."""
    if lm != AUTO:
        if not (path := Path(lm).expanduser()).is_file():
            raise UsageError(f"--lm {lm} is not a file. Name an ARPA file or a KenLM binary, or say {AUTO}.")
        return path
    files = [path for path in checkpoint.folder("language_model") if path.name not in ("attrs.json", "unigrams.txt")]
    if len(files) != 1:
        raise UsageError(f"{checkpoint.name} has {len(files) or 'no'} models in language_model/. Give --lm a file.")
    return files[0]


def with_language_model(options: DecodingOptions, checkpoint: Checkpoint) -> DecodingOptions:
    """With the model's file in place of "auto", and then its saved weights where none were given."""
    if options.lm is None:
        return options
    path = _locate_model(options.lm, checkpoint)
    saved = _saved_weights(path) if options.lm == AUTO else {}
    weights: Any = {name: value for name, value in saved.items() if options.is_default(name)}
    return replace(options, lm=path, **weights)


def _saved_weights(path: Path) -> dict[str, float]:
    """Those beside a checkpoint's own model. pyctcdecode's scale is ours."""
    with suppress(FileNotFoundError):
        try:
            saved = json.loads(path.with_name("attrs.json").read_bytes())
            return {"lm_weight": float(saved["alpha"]), "word_bonus": float(saved["beta"])}
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path.with_name('attrs.json')} is damaged. Name {path} with --lm.") from error
    return {}


class Lexicon:
    """Letter case counts only if both the vocabulary and the model have both cases."""

    def __init__(self, path: Path, spelling: Spelling, language: str | None) -> None:
        is_binary = False
        with suppress(OSError), path.open("rb") as file:  # The other reader reports it.
            is_binary = file.read(len(MAGIC)) == MAGIC
        self.model = model = open_binary(path) if is_binary else ArpaModel(path)
        scores = {id: model.score((), id)[0] for id, word in enumerate(model.words) if word not in _MARKS}
        is_cased = spelling.encoder.is_cased and _has_both_cases("".join(model.words[id] for id in scores))
        self.fold: Callable[[str], str] = str if is_cased else lambda text: lower(text, language)
        self.ids: dict[str, int] = {}
        for id in sorted(scores, key=scores.__getitem__):  # Of two spellings the likelier stays.
            self.ids[self.fold(unicodedata.normalize("NFC", model.words[id]))] = id
        self._sorted = sorted(self.ids)
        self._scores = np.array([scores[self.ids[word]] for word in self._sorted])
        self._check_overlap(os.fspath(path), spelling)

    def best_from(self, beginning: str) -> float | None:
        """The log10 probability of the likeliest word that begins so."""
        first, end = (bisect_left(self._sorted, beginning + ending) for ending in ("", "\U0010ffff"))
        return float(self._scores[first:end].max()) if first < end else None

    def _check_overlap(self, name: str, spelling: Spelling) -> None:
        def letters(is_first: bool) -> set[str]:
            return {self.fold(text) for id, text in spelling.letters.items() if (id in spelling.starts) == is_first}

        firsts, others = letters(True), {text for text in letters(False) if len(text) == 1}
        can_spell = np.array(
            [word in firsts or (others.issuperset(word[1:]) and word[0] in firsts | others) for word in self._sorted],
            bool,
        )
        if (share := (weights := 10**self._scores)[can_spell].sum() / max(weights.sum(), 1e-30)) < _LEAST_SHARE:
            examples = [self._sorted[index] for index in np.argsort(-weights) if not can_spell[index]][:3]
            raise UsageError(
                f"The vocabulary can spell {share:.0%} of the text behind {name}, "
                f"and not {some_of(examples) or 'any'}. Give --lm a model of words in this model's language."
            )


def _has_both_cases(text: str) -> bool:
    return text != text.lower() and text != text.upper()
