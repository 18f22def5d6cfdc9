"""Which clip an output belongs to, so that a rerun skips what is done and overwrites nothing else."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...data.utterance import Utterance
from ...errors import UsageError

_FORMAT = 1
_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


class Journal:
    """A hidden file of JSON lines beside the output: the settings, then each clip's name, noted before its result."""

    def __init__(self, path: Path, settings: Mapping[str, Any], overwrite: bool) -> None:
        self.path, self._header = path, {"format": _FORMAT, "settings": dict(settings)}
        header, *entries = _read(path) or [self._header]
        if header != self._header and not overwrite:
            before = header.get("settings", {})
            name = next((name for name in settings if before.get(name) != settings[name]), "format")
            raise UsageError(
                f"The transcripts in {path.parent} were made with another {name} ({before.get(name)}). "
                "Choose another --output, or add --overwrite."
            )
        same_settings = header == self._header
        self._entries = {entry["source"]: entry if same_settings else entry | {"version": None} for entry in entries}
        self._taken = {entry["name"].casefold() for entry in entries}
        self._copies: dict[str, int] = {}

    def name_of(self, clip: Utterance) -> str | None:
        return self._entries.get(source_of(clip), {}).get("name")

    def is_current(self, clip: Utterance) -> bool:
        """Whether the clip was started with these settings, and its file has not changed since."""
        return self._entries.get(source_of(clip), {}).get("version") == _version_of(clip)

    def new_name(self, wanted: str) -> str:
        """`wanted`, numbered if it is taken, even in another case."""
        name = wanted
        while name.casefold() in self._taken:
            self._copies[wanted] = self._copies.get(wanted, 1) + 1
            name = f"{wanted}-{self._copies[wanted]}"
        self._taken.add(name.casefold())
        return name

    def start(self) -> None:
        replace_file(self.path, "".join(json.dumps(row) + "\n" for row in [self._header, *self._entries.values()]))

    def note(self, clip: Utterance, name: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"source": source_of(clip), "version": _version_of(clip), "name": name}) + "\n")


def source_of(clip: Utterance) -> str:
    audio = os.path.abspath(clip.audio) if isinstance(clip.audio, str) else str(clip.audio)
    own_id = None if clip.id.endswith((Path(audio).stem, Path(audio).name)) else clip.id
    return json.dumps([audio, own_id, clip.offset, clip.offset is not None and clip.stated_duration])


def file_stem(id: str) -> str:
    """Never a path, a hidden file or a Windows device, and short enough for any file system."""
    stem = re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.', "_", id).encode(errors="replace")[:200].decode(errors="ignore")
    return f"_{stem}" if not stem or _DEVICE_NAME.fullmatch(stem) else stem


def replace_file(path: Path, content: str) -> None:
    """All or nothing. A link at `path` is replaced, not followed."""
    draft = path.with_name(f".{os.getpid()}.draft")
    try:
        draft.write_text(content, encoding="utf-8", errors="backslashreplace", newline="\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _version_of(clip: Utterance) -> list[int]:
    if not isinstance(clip.audio, str) or not os.path.isfile(clip.audio):
        return []
    status = os.stat(clip.audio)
    return [status.st_size, int(status.st_mtime)]


def _read(path: Path) -> list[dict[str, Any]]:
    try:
        *lines, _ = path.read_text(encoding="utf-8").split("\n")  # A crash may have cut the last one short.
        return [dict(json.loads(line)) for line in lines]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"{path} is damaged, so finished work cannot be told. Delete it, and add --overwrite."
        ) from error
