"""Where transcripts go: a stream, one file with a line per clip, or a file per clip."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from ...data.utterance import Utterance
from ...errors import UsageError
from ..transcript import Transcript
from .formats import FORMATS, SUBTITLES, render
from .journal import Journal, file_stem, replace_file, source_of


class Output:
    """Building one changes nothing, but refuses whatever would be overwritten. This one is a stream."""

    def __init__(self, clips: Sequence[Utterance], format: str, stream: TextIO) -> None:
        self.todo, self._format, self._stream, self._bare = list(clips), format, stream, len(clips) == 1

    def start(self) -> None:
        """Call it before the first `write`."""

    def write(self, clip: Utterance, transcript: Transcript) -> None:
        self._stream.write(render(self._format, clip, None if self._bare else _one_line(clip.id), transcript))
        self._stream.flush()

    def finish(self) -> None:
        """Call it after the last `write`."""


def open_output(
    clips: Sequence[Utterance],
    format: str | None,
    path: Path | None,
    stream: TextIO,
    settings: Mapping[str, Any],
    overwrite: bool,
) -> Output:
    suffix = path.suffix.lower().removeprefix(".") if path and not path.is_dir() else ""
    is_file = suffix in FORMATS
    format = format or (suffix if is_file else "txt")
    if is_file and suffix != format:
        raise UsageError(f"--output ends in .{suffix}, but --format is {format}. Change one of them.")
    if format in SUBTITLES and len(clips) > 1 and (path is None or is_file):
        raise UsageError(f"Each of the {len(clips)} clips needs a subtitle file of its own. Give --output a folder.")
    if path is None:
        return Output(clips, format, stream)
    check_writable_folder(path.parent if is_file else path, "--output")
    clips = list({source_of(clip): clip for clip in clips}.values())
    if format == "jsonl" or (is_file and len(clips) > 1):
        return _Lines(clips, format, path if is_file else path / "transcripts.jsonl", settings, overwrite)
    if is_file:
        return _Files(clips, format, path.parent, {**settings, "input": source_of(clips[0])}, overwrite, path.name)
    return _Files(clips, format, path, settings, overwrite)


def check_writable_folder(folder: Path, flag: str) -> None:
    """Raise unless `folder` is, or can be made, a folder to write in. Creates nothing."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"{existing} is not a folder that you can write in. Choose another {flag}.")


def refuse_to_overwrite(path: Path) -> None:
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists. Choose another --output, or add --overwrite.")


class _Files(Output):
    def __init__(
        self,
        clips: Sequence[Utterance],
        format: str,
        folder: Path,
        settings: Mapping[str, Any],
        overwrite: bool,
        only_file: str | None = None,
    ) -> None:
        self._format, self._folder = format, folder
        self._journal = journal = Journal(folder / f".{only_file or format}.journal", settings, overwrite)
        self._files: dict[int, tuple[str, Path]] = {}
        self.todo = []
        for clip in clips:
            known = journal.name_of(clip)
            name = known or journal.new_name(file_stem(clip.id))
            file = folder / (only_file or f"{file_stem(name)}.{format}")
            if known is None and not overwrite:
                refuse_to_overwrite(file)
            if overwrite or not journal.is_current(clip) or not file.is_file():
                self.todo.append(clip)
                self._files[id(clip)] = name, file

    def start(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._journal.start()

    def write(self, clip: Utterance, transcript: Transcript) -> None:
        name, file = self._files[id(clip)]
        file.unlink(missing_ok=True)  # Or a crash here would let an outdated one pass for finished.
        self._journal.note(clip, name)
        replace_file(file, render(self._format, clip, None, transcript))


class _Lines(Output):
    def __init__(
        self, clips: Sequence[Utterance], format: str, path: Path, settings: Mapping[str, Any], overwrite: bool
    ) -> None:
        self._format, self._path = format, path
        journal_path = path.with_name(f".{path.name}.journal")
        if not overwrite and not journal_path.exists():
            refuse_to_overwrite(path)
        self._journal = journal = Journal(journal_path, {**settings, "input": "a line per clip"}, overwrite)
        self._names = {id(clip): journal.name_of(clip) or journal.new_name(_one_line(clip.id)) for clip in clips}
        outdated = {self._names[id(clip)] for clip in clips if not journal.is_current(clip)}
        self._kept = [] if overwrite else [line for line in self._lines() if self._name_in(line) not in outdated]
        finished = set(map(self._name_in, self._kept))
        self.todo = [clip for clip in clips if self._names[id(clip)] not in finished]

    def start(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._journal.start()
        replace_file(self._path, "".join(self._kept))

    def write(self, clip: Utterance, transcript: Transcript) -> None:
        name = self._names[id(clip)]
        self._journal.note(clip, name)
        with self._path.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(render(self._format, clip, name, transcript))

    def finish(self) -> None:
        """A rerun's lines belong between the earlier ones. Those of other inputs stay in front."""
        if self._kept:
            order = {name: position for position, name in enumerate(self._names.values())}
            replace_file(
                self._path, "".join(sorted(self._lines(), key=lambda line: order.get(self._name_in(line), -1)))
            )

    def _lines(self) -> list[str]:
        """Without a last one that a crash cut short."""
        text = self._path.read_text(encoding="utf-8-sig", errors="replace") if self._path.is_file() else ""
        return [f"{line}\n" for line in text.split("\n")[:-1]]

    def _name_in(self, line: str) -> str:
        if self._format == "txt":
            return line.partition("\t")[0]
        try:
            return str(json.loads(line)["id"])
        except (ValueError, KeyError, TypeError):
            return ""


def _one_line(id: str) -> str:
    return " ".join(id.split())
