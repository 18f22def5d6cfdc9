"""Recognising a corpus and choosing its splits."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import UsageError, some_of
from ..utterance import Utterance
from .layouts import READERS, Part, ReadOptions, read_dataset, read_hub_dataset

__all__ = ["Corpus", "ReadOptions", "gather_inputs"]

_ROLES = {"train": "train(ing)?", "test": "test(ing)?", "validation": "val(id(ation)?)?|dev(el(opment)?)?|eval"}


class Corpus:
    def __init__(self, name: str, parts: Sequence[Part]) -> None:
        self.name, self._parts = name, parts
        self._read: dict[int, list[Utterance]] = {}

    @classmethod
    def open(cls, data: Any, options: ReadOptions) -> "Corpus":
        """A folder, a manifest, a name on the Hub, or a `datasets` object."""
        if not isinstance(data, str | os.PathLike):
            return cls("the dataset", read_dataset(data, options))
        root = Path(data).expanduser()
        if options.audio_root is not None and not Path(options.audio_root).expanduser().is_dir():
            raise UsageError(f"--audio_root {options.audio_root} is not a folder. Name the one that holds the audio.")
        if not root.exists():
            if isinstance(data, str) and re.fullmatch(r"\w[\w-]*/\w[\w.-]*|\w[\w-]*", data):
                return cls(data, read_hub_dataset(data, options))
            raise UsageError(f"The corpus {root} does not exist. Give a folder, a manifest or a name on the Hub.")
        if parts := _recognise(root, options):
            return cls(str(root), parts)
        raise UsageError(
            f"No corpus in {root}: it is in none of the known layouts. "
            f"Add a metadata.csv with the columns file_name and {options.needs or 'text'}, or name your manifest."
        )

    @cached_property
    def splits(self) -> list[str]:
        names = {part.split for part in self._parts}
        for index, part in enumerate(self._parts):
            names |= set() if part.split else {clip.split for clip in self._clips_of(index)}
        return sorted(filter(None, names))

    def splits_for(self, *roles: str, apart_from: Any = ()) -> str | None:
        """An expression for the first of "train", "test" and "validation" that there is: "test", or "test-a+test-b"."""
        splits = [split for split in self.splits if split not in apart_from]
        for role in roles:
            for pattern in (f"({_ROLES[role]})", rf"({_ROLES[role]})([-_.].*|\d+)"):
                if matches := [split for split in splits if re.fullmatch(pattern, split, re.IGNORECASE)]:
                    return "+".join(matches)
        return None

    def select(self, expression: str | None = None) -> list[Utterance]:
        """The utterances of a split, of several joined with "+", or of all for None; in corpus order."""
        names = None if expression is None else {self._split_called(name.strip()) for name in expression.split("+")}
        wanted = [index for index, part in enumerate(self._parts) if names is None or part.split in (None, *names)]
        clips = [clip for index in wanted for clip in self._clips_of(index) if names is None or clip.split in names]
        if "validated" in (names or self.splits) and len(wanted) > 1:  # Common Voice's holds the other splits.
            others = {clip.audio for clip in clips if clip.split != "validated"}
            clips = [clip for clip in clips if clip.split != "validated" or clip.audio not in others]
        if not clips:
            what = f"The split {expression} of" if expression else "The corpus"
            raise UsageError(f"{what} {self.name} is empty. List at least one clip in its manifest.")
        return clips

    def _split_called(self, name: str) -> str:
        """The Hub says "validation" where toolkits say "dev" or "valid"."""
        matches = [split for split in self.splits if split.lower() == name.lower()]
        if not matches and name == "validation":
            matches = [split for split in self.splits if re.fullmatch(_ROLES[name], split)]
        if name in matches or len(matches) == 1:
            return name if name in matches else matches[0]
        remedy = f"Choose among {some_of(self.splits, 12)}" if self.splits else "It has none, so name no split"
        raise UsageError(f"The corpus {self.name} has no split {name!r}. {remedy}.")

    def _clips_of(self, index: int) -> list[Utterance]:
        if index not in self._read:
            self._read[index] = list(self._parts[index].read())
        return self._read[index]


def gather_inputs(inputs: Sequence[str], split: str | None, options: ReadOptions) -> list[Utterance]:
    """The clips of audio files, folders and corpora, in the order given. A missing file is one clip that will fail."""
    clips = []
    for name in inputs:
        path = Path(name).expanduser()
        if parts := _recognise(path, options) if path.exists() else []:
            clips += Corpus(str(path), parts).select(split)
        elif path.is_dir():
            raise UsageError(f"The folder {path} holds no audio. Give one with recordings, or a corpus.")
        elif not path.exists() and not path.suffix and len(inputs) == 1:
            clips += Corpus.open(name, options).select(split)
        elif split is not None:
            raise UsageError(f"{path} is not a corpus, so it has no split {split!r}. Drop --split.")
        else:
            clips.append(Utterance(path.stem, str(path), channel=options.channel))
    _tell_namesakes_apart(clips)
    return clips


def _recognise(root: Path, options: ReadOptions) -> list[Part]:
    return next(filter(None, (reader(root, options) for reader in READERS)), [])


def _tell_namesakes_apart(clips: Sequence[Utterance]) -> None:
    """Where different files share a stem that is their id, it becomes as much of the path as differs."""
    by_id = defaultdict(list)
    for clip in clips:
        if isinstance(clip.audio, str) and clip.id == os.path.splitext(os.path.basename(clip.audio))[0]:
            by_id[clip.id].append(clip)
    for group in by_id.values():
        if len(group) > 1 and len(paths := {os.path.abspath(str(clip.audio)) for clip in group}) > 1:
            common = os.path.commonpath(list(paths))
            stems_differ = len({os.path.splitext(path)[0] for path in paths}) == len(paths)
            for clip in group:
                relative = Path(os.path.relpath(str(clip.audio), common))
                clip.id = (relative.with_suffix("") if stems_differ else relative).as_posix()
