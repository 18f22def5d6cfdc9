"""Recognising a corpus and choosing its splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..errors import UsageError, some_of
from .audio import AUDIO_SUFFIXES
from .readers import Columns, read_audio_folder, read_librispeech
from .utterance import Utterance

_READERS = (read_audio_folder, read_librispeech)


@dataclass(frozen=True)
class Corpus:
    root: Path
    utterances: list[Utterance]

    @classmethod
    def recognise(cls, root: Path, columns: Columns) -> "Corpus | None":
        """The corpus at `root`, or None if it is in no known layout."""
        for reader in _READERS:
            if (utterances := reader(root, columns)) is not None:
                if not utterances:
                    raise UsageError(f"The corpus {root} is empty. List at least one clip in its manifest.")
                return cls(root, utterances)
        return None

    @classmethod
    def open(cls, root: str | Path, columns: Columns) -> "Corpus":
        root = Path(root).expanduser()
        if not root.exists():
            raise UsageError(f"The corpus {root} does not exist. Give a local folder; Hub datasets are not supported.")
        if (corpus := cls.recognise(root, columns)) is None:
            raise UsageError(
                f"No corpus in {root}: it has no metadata.csv and no LibriSpeech *.trans.txt. "
                "Add a metadata.csv with the columns file_name and text."
            )
        return corpus

    @cached_property
    def splits(self) -> list[str]:
        return sorted({utterance.split for utterance in self.utterances if utterance.split})

    def splits_named(self, *stems: str) -> str | None:
        """An expression for the splits called like the first of `stems` that matches: "test", "test-clean"."""
        for stem in stems:
            if matches := [split for split in self.splits if split.lower().startswith(stem)]:
                return stem if stem in matches else "+".join(matches)
        return None

    def select(self, expression: str | None) -> list[Utterance]:
        """The utterances of a split, of several joined with "+", or of all for None; in corpus order."""
        if expression is None:
            return self.utterances
        names = {name.strip() for name in expression.split("+")}
        if unknown := sorted(names.difference(self.splits)):
            remedy = f"Choose among {some_of(self.splits, 12)}" if self.splits else "It has none, so name no split"
            raise UsageError(f"The corpus {self.root} has no split {unknown[0]!r}. {remedy}.")
        return [utterance for utterance in self.utterances if utterance.split in names]


def gather_inputs(inputs: Sequence[str], split: str | None, columns: Columns) -> list[Utterance]:
    """The clips of audio files, corpora and plain folders of audio, in the order given."""
    utterances = []
    for path in (Path(name).expanduser() for name in inputs):
        if not path.exists():
            raise UsageError(f"{path} does not exist. Give an audio file, a folder or a corpus.")
        if corpus := Corpus.recognise(path, columns):
            utterances += corpus.select(split)
            continue
        if split is not None:
            raise UsageError(f"{path} is not a corpus, so it has no split {split!r}. Drop --split.")
        files = [path] if path.is_file() else sorted(filter(_is_audio_file, path.rglob("*")))
        if not files:
            raise UsageError(f"The folder {path} holds no audio. Give one with WAV, FLAC, MP3 or Ogg files.")
        utterances += [Utterance(file.stem, file) for file in files]
    return utterances


def _is_audio_file(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES and not path.name.startswith(".") and path.is_file()
