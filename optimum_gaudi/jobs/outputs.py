"""Where a job's results go. Each kind of output knows which clips it lacks, and never loses an edit."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

from ..data.corpora.layouts.own_outputs import digest_of
from ..data.corpora.names import distinct_names, wanted_names
from ..data.utterance import Utterance
from ..errors import UsageError
from ..files import append_durably, encoded, refuse_to_overwrite, replace_file, replace_files
from ..log import logger
from ..printable import printable
from .journal import Entry, Journal

Render = Callable[[Utterance, str | None, Any], Any]
"""A clip's text or bytes, from the clip, its name among others, and its result."""
Items = Sequence[tuple[Utterance, Any]]
"""Clips, and what has been prepared for each."""
_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_ZEROS = bytes(8)
"""What a file system leaves where data had not reached the disk before a power cut."""


def file_stem(id: str) -> str:
    """Never a path, a hidden file or a Windows device, and short enough for any file system."""
    stem = re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.', "_", id).encode(errors="replace")[:200].decode(errors="ignore")
    return f"_{stem}" if not stem or _DEVICE_NAME.fullmatch(stem) else stem


class Output:
    """Making one changes nothing, but refuses whatever would be overwritten."""

    names_files = False

    def __init__(self, clips: Sequence[Utterance], journal: Journal | None, place: Path | None) -> None:
        self.clips, self.todo, self.place, self._journal = clips, list(clips), place, journal
        self.kept_options = journal.kept_options if journal else {}
        self.spared: list[str] = []
        """The outputs that are outdated, but that someone may have edited."""
        wanted = map(file_stem, wanted_names(clips)) if self.names_files else wanted_names(clips)
        names = map(journal.name_of, clips, wanted) if journal else distinct_names(clips)
        self.names = dict(zip(map(id, clips), names, strict=True))

    def earlier_warnings(self) -> list[str]:
        due = set(map(id, self.todo))
        entries = (self._journal and self._journal.entry_of(clip) for clip in self.clips if id(clip) not in due)
        return [warning for entry in entries if entry for warning in entry.warnings]

    def start(self, pipeline: Any) -> None:
        """Before the first `write`. The `pipeline` is None if there is nothing to do."""
        if self._journal:
            self._journal.start()

    def prepare(self, clip: Utterance, result: Any) -> Any:
        """What `write` needs of a result. It runs on a host worker, so it may change nothing of this object."""
        raise NotImplementedError

    def write(self, items: Items) -> None:
        """Several at once, which then share their waits for the disk."""
        raise NotImplementedError

    def end(self, is_finished: bool) -> None:
        """After the last `write`, unless that failed."""
        if self._journal:
            self._journal.end(is_finished)


class Printed(Output):
    def __init__(self, clips: Sequence[Utterance], render: Render, stream: TextIO) -> None:
        super().__init__(clips, None, None)
        self._render, self._stream = render, stream

    def prepare(self, clip: Utterance, result: Any) -> str:
        return self._render(clip, self.names[id(clip)] if len(self.names) > 1 else None, result)

    def write(self, items: Items) -> None:
        self._stream.write("".join(text for _, text in items))
        self._stream.flush()


class Files(Output):
    """A file per clip: `place` itself for a lone clip, or with an `ending` one in that folder."""

    _journal: Journal
    names_files = True

    def __init__(self, clips: Sequence[Utterance], journal: Journal, place: Path, render: Render, ending: str) -> None:
        if not ending:
            journal.entries = {entry.name: entry for entry in filter(None, map(journal.entry_of, clips))}
        super().__init__(clips, journal, place)
        self._place, self._render, self._ending = place, render, ending
        for clip in () if journal.overwrites else clips:
            if journal.entry_of(clip) is None:
                refuse_to_overwrite(self.file_of(clip))
        due = (clip for clip in clips if journal.overwrites or not (journal.is_current(clip) and self._is_there(clip)))
        self.todo = list(filter(self._may_write, due))

    def prepare(self, clip: Utterance, result: Any) -> tuple[Entry, bytes]:
        content = encoded(self._render(clip, None, result))
        return self._journal.entry_for(clip, self.names[id(clip)], result.warnings, digest_of(content)), content

    def write(self, items: Items) -> None:
        due = [(self.file_of(clip), entry, content) for clip, (entry, content) in items if self._may_write(clip)]
        for file, _, _ in due:
            file.unlink(missing_ok=True)  # Or a crash here would let an outdated one pass for finished.
        self._journal.note([entry for _, entry, _ in due])
        replace_files({file: content for file, _, content in due})

    def file_of(self, clip: Utterance) -> Path:
        return self._place / f"{file_stem(self.names[id(clip)])}.{self._ending}" if self._ending else self._place

    def _is_there(self, clip: Utterance) -> bool:
        """Not if a power cut has left it blank. After a run that ended in order, an empty file is someone's edit."""
        if not (path := self.file_of(clip)).is_file():
            return False
        with path.open("rb") as file:
            head, entry = file.read(len(_ZEROS)), self._journal.entry_of(clip)
        return any(head) if head else bool(self._journal.ending or (entry and entry.output == digest_of(b"")))

    def _may_write(self, clip: Utterance) -> bool:
        file, entry = self.file_of(clip), self._journal.entry_of(clip)
        is_free = self._journal.overwrites or not self._is_there(clip)
        if is_free or (entry and entry.output == digest_of(file.read_bytes())):
            return True
        self.spared.append(str(file))
        return False


class Lines(Output):
    """One file with a line per clip. The lines that it did not write itself keep their bytes."""

    _journal: Journal

    def __init__(self, clips: Sequence[Utterance], journal: Journal, place: Path, render: Render) -> None:
        super().__init__(clips, journal, place)
        self._path, self._render, self._kept = place, render, list[bytes]()
        outdated = {printable(self.names[id(clip)]): clip for clip in clips if not journal.is_current(clip)}
        for line in [] if journal.overwrites else self._whole_lines():
            if clip := outdated.get(name := self._name_in(line)):
                if (entry := journal.entry_of(clip)) and entry.output == _digest_of_line(line):
                    continue
                self.spared.append(f"the line of {name} in {place}")
            self._kept.append(line)
        finished = set(map(self._name_in, self._kept))
        self.todo = [clip for clip in clips if printable(self.names[id(clip)]) not in finished]

    def start(self, pipeline: Any) -> None:
        super().start(pipeline)
        if self.todo:
            replace_file(self._path, b"".join(self._kept))

    def prepare(self, clip: Utterance, result: Any) -> tuple[Entry, bytes]:
        line = encoded(self._render(clip, name := self.names[id(clip)], result))
        return self._journal.entry_for(clip, name, result.warnings, _digest_of_line(line)), line

    def write(self, items: Items) -> None:
        self._journal.note([entry for _, (entry, _) in items])
        append_durably(self._path, b"".join(line for _, (_, line) in items))

    def end(self, is_finished: bool) -> None:
        """A rerun's lines belong between the earlier ones. Those of other inputs stay in front."""
        if is_finished and self._kept and (self.todo or self._journal.ending != "finished"):
            order = {printable(name): position for position, name in enumerate(self.names.values())}
            lines = sorted(self._whole_lines(), key=lambda line: order.get(self._name_in(line), -1))
            replace_file(self._path, b"".join(lines))
        super().end(is_finished)

    def _whole_lines(self) -> list[bytes]:
        """A last line without an end is an editor's, or was cut short by a crash."""
        content, journal = self._path.read_bytes() if self._path.is_file() else b"", self._journal
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise UsageError(f"{self._path} has been saved as UTF-16. Save it as UTF-8, or choose another --output.")
        lines = re.findall(rb".*\n|.+", content.removeprefix(b"\xef\xbb\xbf"))
        if not (lines := [line for line in lines if _ZEROS not in line]) or lines[-1].endswith(b"\n"):
            return lines
        written = {printable(name): entry for name, entry in journal.entries.items()}
        entry = written.get(self._name_in(lines[-1]))
        is_whole = entry and (journal.ending or entry.name not in journal.last_names)
        if journal.ending == "finished" or is_whole:
            return [*lines[:-1], lines[-1] + b"\n"]
        logger.warning("The last line of %s was cut short, and is written again: %r", self._path, lines[-1][:80])
        return lines[:-1]

    def _name_in(self, line: bytes) -> str:
        text, is_plain = line.decode(errors="replace"), self._path.suffix.lower() == ".txt"
        try:
            return printable(text.partition("\t")[0] if is_plain else str(json.loads(text)["id"]))
        except (ValueError, KeyError, TypeError):
            return ""


def _digest_of_line(line: bytes) -> str:
    return digest_of(line.rstrip(b"\r\n"))


class Collected(Output):
    """Keeps what `summarize` makes of the pipeline, a clip and its result, for files that are written at the end."""

    def __init__(self, clips: Sequence[Utterance], journal: Journal | None, place: Path | None, summarize: Any) -> None:
        super().__init__(clips, journal, place)
        self.results, self._summarize = dict[int, Any](), summarize
        if journal and journal.overwrites:
            journal.entries = {}
        elif journal:
            current = filter(journal.is_current, clips)
            self.results = {id(clip): journal.entries[self.names[id(clip)]].result for clip in current}
        self.todo = [clip for clip in clips if id(clip) not in self.results]

    def start(self, pipeline: Any) -> None:
        super().start(pipeline)
        self._pipeline = pipeline

    def prepare(self, clip: Utterance, result: Any) -> tuple[Entry | None, Any]:
        summary, journal = self._summarize(self._pipeline, clip, result), self._journal
        entry = journal.entry_for(clip, self.names[id(clip)], result.warnings, None, summary) if journal else None
        return entry, summary

    def write(self, items: Items) -> None:
        self.results.update((id(clip), summary) for clip, (_, summary) in items)
        if self._journal:
            self._journal.note([entry for _, (entry, _) in items])

    def end(self, is_finished: bool) -> None:
        super().end(is_finished)
        self._pipeline = None  # The next model may need its memory.


class Several(Output):
    """Outputs of the same clips, of which each gets those that it lacks. The first names the place."""

    def __init__(self, *parts: Output) -> None:
        super().__init__(parts[0].clips, None, parts[0].place)
        self._parts = [(part, set(map(id, part.todo))) for part in parts]
        self.kept_options, self._journal, self.spared = parts[0].kept_options, parts[0]._journal, parts[0].spared
        self.spared += (name for part in parts[1:] for name in part.spared)
        self.todo = [clip for clip in self.clips if any(id(clip) in due for _, due in self._parts)]

    def start(self, pipeline: Any) -> None:
        for part, _ in self._parts:
            part.start(pipeline)

    def prepare(self, clip: Utterance, result: Any) -> list[Any]:
        return [part.prepare(clip, result) if id(clip) in due else None for part, due in self._parts]

    def write(self, items: Items) -> None:
        for index, (part, due) in enumerate(self._parts):
            if own := [(clip, prepared[index]) for clip, prepared in items if id(clip) in due]:
                part.write(own)

    def end(self, is_finished: bool) -> None:
        for part, _ in self._parts:
            part.end(is_finished)
