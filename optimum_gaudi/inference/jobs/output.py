"""Where results go: a stream, one file with a line per clip, or a file per clip."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ...data.corpora.inputs import distinct_names, wanted_names
from ...data.corpora.layouts.own_outputs import digest_of
from ...data.utterance import Utterance
from ...errors import UsageError
from ...log import logger
from ...printable import printable
from .formats import SUBTITLES, TRANSCRIPTS, Kind, Render
from .journal import MANY_CLIPS, ONE_CLIP, Journal
from .sources import part_of, place_of
from .writing import check_writable_folder, encoded, refuse_to_overwrite, replace_file, sole_writer

_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_ENDINGS = {"textgrid": "TextGrid"}
# Whoever writes one of these endings means a file.
_OTHER_FORMATS = re.compile(
    r"(nd)?json|[ct]sv|xlsx?|docx?|pdf|md|html?|xml|ya?ml|text|log|ass|ssa|sub|lrc|ctm|textgrid"
)


class Output:
    """Building one changes nothing, but refuses whatever would be overwritten. This one is a stream."""

    def __init__(
        self, clips: Sequence[Utterance], format: str, render: Render, stream: TextIO, settings: Mapping[str, Any]
    ) -> None:
        self.todo, self.settings, self._format, self._stream = list(clips), settings, format, stream
        self._render = render
        self.spared: list[str] = []
        """The outputs that are outdated, but that someone may have edited."""
        self._names: dict[int, Any] = dict(zip(map(id, clips), distinct_names(clips), strict=True))

    def start(self) -> None:
        """Call it before the first `write`."""

    def write(self, clip: Utterance, result: Any) -> None:
        self._stream.write(
            self._render(self._format, clip, self._names[id(clip)] if len(self._names) > 1 else None, result)
        )
        self._stream.flush()

    def end(self, is_finished: bool) -> None:
        """Call it after the last `write`, unless that failed."""


@contextmanager
def open_output(
    clips: Sequence[Utterance],
    settings: Mapping[str, Any],
    *,
    kind: Kind,
    format: str | None,
    path: Path | None,
    stream: TextIO,
    overwrite: bool,
) -> Iterator[Output]:
    suffix = path.suffix.lower().removeprefix(".") if path and not path.is_dir() else ""
    is_file, (*some, last) = suffix in kind.formats, kind.formats
    if not is_file and (_OTHER_FORMATS.fullmatch(suffix) or suffix in TRANSCRIPTS.formats):
        raise UsageError(
            f"--output ends in .{suffix}, which is not a format that is written. "
            f"End it in .{', .'.join(some)} or .{last}, or name a folder."
        )
    format = format or (suffix if is_file else "txt" if "txt" in kind.formats else "jsonl")
    if is_file and suffix != format:
        raise UsageError(f"--output ends in .{suffix}, but --format is {format}. Change one of them.")
    if format not in ("txt", "jsonl") and len(clips) > 1 and (is_file or (path is None and format != "ctm")):
        what = "subtitle" if format in SUBTITLES else format
        raise UsageError(f"Each of the {len(clips)} clips needs a {what} file of its own. Give --output a folder.")
    if path is None:
        yield Output(clips, format, kind.render, stream, settings)
        return
    distinct = distinct_clips(clips)
    file = path if is_file else path / f"{kind.name}.jsonl" if format == "jsonl" else None
    folder, name = (file.parent, file.name) if file else (path, format)
    check_writable_folder(folder, "--output")
    with sole_writer(folder / f".{name}.lock", file or folder):
        has_lines = file is not None and (format == "jsonl" or len(distinct) > 1)
        if file and not overwrite and not (folder / f".{name}.journal").exists():
            refuse_to_overwrite(file)
        settings = {**settings, "input": MANY_CLIPS if has_lines else ONE_CLIP} if file else settings
        journal = Journal(folder / f".{name}.journal", settings, distinct, overwrite)
        yield (Lines if has_lines else Files)(distinct, format, kind.render, journal, overwrite, file)


def distinct_clips(clips: Sequence[Utterance]) -> list[Utterance]:
    distinct = list({(place_of(clip), part_of(clip)): clip for clip in clips}.values())
    if len(distinct) < len(clips):
        logger.warning("%d clips repeat others exactly, and are written once.", len(clips) - len(distinct))
    return distinct


def file_stem(id: str) -> str:
    """Never a path, a hidden file or a Windows device, and short enough for any file system."""
    stem = re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.', "_", id).encode(errors="replace")[:200].decode(errors="ignore")
    return f"_{stem}" if not stem or _DEVICE_NAME.fullmatch(stem) else stem


class Files(Output):
    def __init__(
        self,
        clips: Sequence[Utterance],
        format: str,
        render: Render,
        journal: Journal,
        overwrite: bool,
        only_file: Path | None,
    ) -> None:
        self._format, self._journal, self._overwrite, self._only_file = format, journal, overwrite, only_file
        self.todo, self.spared, self.settings, self._names, self._render = [], [], journal.settings, {}, render
        if only_file:
            journal.entries = {entry.name: entry for entry in filter(None, map(journal.entry_of, clips))}
        for clip, wanted in zip(clips, wanted_names(clips), strict=True):
            self._names[id(clip)] = journal.name_of(clip, file_stem(wanted))
            if journal.entry_of(clip) is None and not overwrite:
                refuse_to_overwrite(self.file_of(clip))
            is_done = journal.is_current(clip) and self.file_of(clip).is_file() and not overwrite
            if not is_done and self._may_write(clip):
                self.todo.append(clip)

    def start(self) -> None:
        self._journal.start()

    def write(self, clip: Utterance, result: Any) -> None:
        if self._may_write(clip):
            file, content = self.file_of(clip), encoded(self._render(self._format, clip, None, result))
            file.unlink(missing_ok=True)  # Or a crash here would let an outdated one pass for finished.
            self._journal.note(clip, self._names[id(clip)], digest_of(content))
            replace_file(file, content)

    def file_of(self, clip: Utterance) -> Path:
        ending = _ENDINGS.get(self._format, self._format)
        return self._only_file or self._journal.path.with_name(f"{file_stem(self._names[id(clip)])}.{ending}")

    def _may_write(self, clip: Utterance) -> bool:
        file, entry = self.file_of(clip), self._journal.entry_of(clip)
        if self._overwrite or not file.is_file() or (entry and entry.output == digest_of(file.read_bytes())):
            return True
        self.spared.append(str(file))
        return False


class Lines(Output):
    """The lines that it did not write itself keep their bytes."""

    def __init__(
        self, clips: Sequence[Utterance], format: str, render: Render, journal: Journal, overwrite: bool, path: Any
    ) -> None:
        self._format, self._journal, self._path, self.settings = format, journal, path, journal.settings
        self._render = render
        names = [journal.name_of(clip, wanted) for clip, wanted in zip(clips, wanted_names(clips), strict=True)]
        self._names = dict(zip(map(id, clips), names, strict=True))
        outdated = {
            printable(name): clip for name, clip in zip(names, clips, strict=True) if not journal.is_current(clip)
        }
        self._kept, self.spared = [], []
        for line in [] if overwrite else self._whole_lines():
            if clip := outdated.get(name := self._name_in(line)):
                if (entry := journal.entry_of(clip)) and entry.output == _digest_of_line(line):
                    continue
                self.spared.append(f"the line of {name} in {path}")
            self._kept.append(line)
        finished = set(map(self._name_in, self._kept))
        self.todo = [clip for clip, name in zip(clips, names, strict=True) if printable(name) not in finished]

    def start(self) -> None:
        self._journal.start()
        if self.todo:
            replace_file(self._path, b"".join(self._kept))

    def write(self, clip: Utterance, result: Any) -> None:
        line = encoded(self._render(self._format, clip, name := self._names[id(clip)], result))
        self._journal.note(clip, name, _digest_of_line(line))
        with self._path.open("ab") as file:
            file.write(line)

    def end(self, is_finished: bool) -> None:
        """A rerun's lines belong between the earlier ones. Those of other inputs stay in front."""
        if is_finished and self._kept:
            order = {printable(name): position for position, name in enumerate(self._names.values())}
            lines = sorted(self._lines(), key=lambda line: order.get(self._name_in(line), -1))
            replace_file(self._path, b"".join(line if line.endswith(b"\n") else line + b"\n" for line in lines))
        self._journal.end("finished" if is_finished else "stopped")

    def _lines(self) -> list[bytes]:
        content = self._path.read_bytes() if self._path.is_file() else b""
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise UsageError(f"{self._path} has been saved as UTF-16. Save it as UTF-8, or choose another --output.")
        return re.findall(rb".*\n|.+", content.removeprefix(b"\xef\xbb\xbf"))

    def _whole_lines(self) -> list[bytes]:
        """A last line without an end is an editor's, or was cut short by a crash."""
        lines, journal = self._lines(), self._journal
        if not lines or lines[-1].endswith(b"\n"):
            return lines
        written = {printable(name) for name in journal.entries if journal.ending or name != journal.last_name}
        if journal.ending == "finished" or self._name_in(lines[-1]) in written:
            return [*lines[:-1], lines[-1] + b"\n"]
        logger.warning("The last line of %s was cut short, and is written again: %r", self._path, lines[-1][:80])
        return lines[:-1]

    def _name_in(self, line: bytes) -> str:
        text = line.decode(errors="replace")
        try:
            return printable(text.partition("\t")[0] if self._format == "txt" else str(json.loads(text)["id"]))
        except (ValueError, KeyError, TypeError):
            return ""


def _digest_of_line(line: bytes) -> str:
    return digest_of(line.rstrip(b"\r\n"))
