"""An array file per clip, and an index of them."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...data.utterance import Utterance
from ...errors import UsageError
from .formats import json_line
from .journal import Journal
from .output import Files, Lines, Output, distinct_clips
from .writing import check_writable_folder, refuse_to_overwrite, sole_writer

_INDEX, _FORMAT = "index.jsonl", 1


@contextmanager
def open_arrays(
    clips: Sequence[Utterance], settings: Mapping[str, Any], *, folder: Path, overwrite: bool
) -> Iterator[Output]:
    if folder.suffix.lower() in (".npy", ".npz", ".jsonl") and not folder.is_dir():
        raise UsageError(f"--output is {folder}, but each clip gets a file of its own. Name a folder.")
    check_writable_folder(folder, "--output")
    with sole_writer(folder / ".npy.lock", folder):
        yield _Arrays(distinct_clips(clips), settings, folder, overwrite)


class _Arrays(Output):
    """The two have a journal each, so either is made again when it is missing, and neither loses an edit."""

    def __init__(self, clips: Sequence[Utterance], settings: Mapping[str, Any], folder: Path, overwrite: bool) -> None:
        if not overwrite and not (folder / f".{_INDEX}.journal").exists():
            refuse_to_overwrite(folder / _INDEX)
        journals = [Journal(folder / f".{name}.journal", settings, clips, overwrite) for name in ("npy", _INDEX)]
        self._files = Files(clips, "npy", _as_npy, journals[0], overwrite, None)
        self._index = Lines(clips, "jsonl", self._row, journals[1], overwrite, folder / _INDEX)
        self._due = [(part, set(map(id, part.todo))) for part in (self._files, self._index)]
        self.settings, self.spared, edited = settings, self._files.spared, set(self._files.spared)
        self.spared += self._index.spared
        due = (clip for clip in clips if any(id(clip) in ids for _, ids in self._due))
        self.todo = [clip for clip in due if str(self._files.file_of(clip)) not in edited]

    def start(self) -> None:
        self._files.start()
        self._index.start()

    def write(self, clip: Utterance, result: Any) -> None:
        for part, ids in self._due:
            if id(clip) in ids:
                part.write(clip, result)

    def end(self, is_finished: bool) -> None:
        self._index.end(is_finished)

    def _row(self, format: str, clip: Utterance, name: str | None, result: Any) -> str:
        fields = {"file": self._files.file_of(clip).name, "shape": result.array.shape, "format": _FORMAT}
        return json_line(clip, name, result.duration, fields)


def _as_npy(format: str, clip: Utterance, name: str | None, result: Any) -> bytes:
    np.save(file := io.BytesIO(), result.array)
    return file.getvalue()
