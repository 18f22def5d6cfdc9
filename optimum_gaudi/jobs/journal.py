"""What made each output, so that a rerun skips what is done and overwrites nothing else."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.corpora.layouts.own_outputs import digest_of
from ..data.corpora.names import Names
from ..data.utterance import Utterance
from ..errors import UsageError
from ..files import append_durably, encoded, refuse_to_overwrite, replace_file
from ..log import logger
from ..version import __version__
from .settings import Settings, upgraded
from .sources import part_of, place_of, version_of

_FORMAT = 3
ONE_CLIP, MANY_CLIPS = "one clip", "a line per clip"


@dataclass
class Entry:
    name: str
    place: str
    relative: str | None
    """The audio's path from the journal's folder."""
    part: tuple[Any, ...]
    version: list[int] | None = None
    audio: str | None = None
    """The digest of what was transcribed. None if the output is outdated, whatever the audio is now."""
    language: str | None = None
    output: str | None = None
    """The digest of what was written. None if that is not known, and so may have been edited."""
    text: str | None = None
    """The digest of the transcript that was aligned or scored, and of the speakers' turns."""
    warnings: Sequence[str] = ()
    result: Any = None
    """Where the output is written only at the end, what it needs of this clip."""


class Journal:
    """A hidden file of JSON lines beside the output: the settings, then an entry for each clip.

    An entry is on the disk before its result is written. So a crash leaves no result that the journal does not know.
    """

    def __init__(self, path: Path, settings: Settings, clips: Sequence[Utterance], overwrite: bool) -> None:
        self.path, self.overwrites, self._settings, self._digests = path, overwrite, settings, settings.digests
        self._folders = dict[str, str | None]()
        """Those of the audio, as seen from here."""
        header, *rows = _read(path) or [{}]
        self.ending: str | None = "stopped" if header.get("format") == 1 else rows[-1].get("ending") if rows else None
        """How the last run ended: "finished", "stopped", or None for a crash."""
        self.kept_options: dict[str, Any] = {}
        """Those whose default has changed since the job began, with their values then."""
        try:
            self._model = settings.model_now(header.get("model", {}))
            difference = self._difference(header, clips) if header else None
            entries = [self._upgraded(row) if header["format"] == 1 else Entry(**row) for row in rows if "name" in row]
            self._together = int(next((row["together"] for row in reversed(rows) if "together" in row), 1))
            self._published = {row["published"] for row in rows if "published" in row}
        except UsageError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise _damaged(path) from error
        if difference and not overwrite:
            name = re.sub(r"^\.|(\.\d+)?\.journal$", "", path.name)
            output = path.with_name(name) if "." in name else f"The {name} output in {path.parent}"
            raise UsageError(f"{output} was made with {difference}. Write elsewhere, or add --overwrite to replace it.")
        self.last_names = {entry.name for entry in entries[-self._together :]}
        """Those whose results were being written last, so that a crash may have cut any of them short."""
        self.entries = {entry.name: entry for entry in entries}
        for entry in self.entries.values():
            entry.part = tuple(entry.part)
            self._digests.remember(entry.place, entry.version, entry.audio)
            entry.audio = None if difference else entry.audio
        self._names, self._versions = Names(self.entries), {id(clip): version_of(clip.audio) for clip in clips}
        self._matches = self._match(clips, had_no_channels=header.get("format") == 1)

    def entry_of(self, clip: Utterance) -> Entry | None:
        return self._matches.get(id(clip))

    def name_of(self, clip: Utterance, wanted: str) -> str:
        return entry.name if (entry := self.entry_of(clip)) else self._names.new(wanted)

    def is_current(self, clip: Utterance) -> bool:
        """Whether the clip was begun with these settings, and is still the same."""
        if (entry := self.entry_of(clip)) is None or entry.audio is None or entry.language != self._language_of(clip):
            return False
        if entry.text != self._settings.text_digest(clip):
            return False
        if (digest := self._digests.of(clip.audio)) is not None and entry.audio in (digest, ""):
            entry.place, entry.relative = place_of(clip), self._relative(clip)
            entry.version, entry.audio = version_of(clip.audio), digest
            return True
        return False

    def start(self) -> None:
        header = {"format": _FORMAT, "version": __version__, "settings": self._settings.values}
        header |= {"defaults": self._settings.defaults, "model": self._model}
        published, ending = [{"published": each} for each in sorted(self._published)], [{"ending": self.ending}]
        rows = [header, *published, *map(vars, self.entries.values()), {"together": self._together}]
        rows += ending if self.ending else []
        replace_file(self.path, encoded("".join(json.dumps(row) + "\n" for row in rows)))

    def entry_for(
        self, clip: Utterance, name: str, warnings: Sequence[str], output: str | None, result: Any = None
    ) -> Entry:
        """It reads the audio's file and changes nothing, so a worker can do it."""
        version = version_of(clip.audio)
        is_unchanged = version == self._versions[id(clip)]
        audio = self._digests.of(clip.audio) if is_unchanged else None
        where, inputs = (place_of(clip), self._relative(clip), part_of(clip)), (version, audio, self._language_of(clip))
        return Entry(name, *where, *inputs, output, self._settings.text_digest(clip), warnings, result)

    def note(self, entries: Sequence[Entry]) -> None:
        self.entries.update((entry.name, entry) for entry in entries)
        self._append(*map(vars, entries), {"together": len(entries)})

    def claim(self, path: Path) -> None:
        """Refuses a file that is to be published, if it exists and is not as this job left it."""
        if path.is_file() and self.overwrites:
            self._published.add(digest_of(path.read_bytes()))
        elif not (path.is_file() and digest_of(path.read_bytes()) in self._published):
            refuse_to_overwrite(path)

    def publish(self, path: Path, content: bytes) -> None:
        """Write a file that is made of all clips' results."""
        self._append({"published": digest_of(content)})
        replace_file(path, content)

    def end(self, is_finished: bool) -> None:
        self._append({"ending": "finished" if is_finished else "stopped"})

    def _append(self, *rows: Mapping[str, Any]) -> None:
        append_durably(self.path, encoded("".join(json.dumps(row) + "\n" for row in rows)))

    def _language_of(self, clip: Utterance) -> str | None:
        return clip.language if self._settings.values.get("row_languages") else None

    def _relative(self, clip: Utterance) -> str | None:
        if not isinstance(clip.audio, str):
            return None
        folder, name = os.path.split(clip.audio)
        if folder not in self._folders:
            self._folders[folder] = None
            with suppress(ValueError):  # On another drive.
                self._folders[folder] = Path(os.path.relpath(folder or ".", self.path.parent)).as_posix()
        return (seen := self._folders[folder]) and f"{seen}/{name}".removeprefix("./")

    def _difference(self, header: Mapping[str, Any], clips: Sequence[Utterance]) -> str | None:
        if header["format"] > _FORMAT:
            raise UsageError(f"{self.path} was written by a newer release of optimum_gaudi. Upgrade the package.")
        is_old = header["format"] < _FORMAT
        before, defaults = upgraded(header["settings"]) if is_old else (header["settings"], header["defaults"])
        has_same_name = before["model"] == self._settings.values["model"]
        if header["format"] == 1:  # It knew a model by its path, and a lone clip by its source.
            if not has_same_name:
                return f"another model ({before['model']})"
            if before.get("input") == json.dumps([place_of(clips[0]), *part_of(clips[0])[:3]]):
                before["input"] = ONE_CLIP
        elif header["model"]["digest"] != self._model["digest"]:
            return f"another model ({before['model']}{', whose files have changed since' if has_same_name else ''})"
        kept = {} if self.overwrites else self._settings.changed_defaults(before, defaults)
        self.kept_options, self._settings = kept, self._settings.including(**kept)
        if not (difference := self._settings.difference(before)):
            for name, value in kept.items():
                logger.info("An earlier release began this job, so it goes on with %s set to %s.", name, value)
        return difference

    def _upgraded(self, row: Mapping[str, Any]) -> Entry:
        """Format 1 went by a file's size and whole seconds. A dataset's row gets the digest that it next shows."""
        (place, *part), version = json.loads(row["source"]), version_of(json.loads(row["source"])[0])
        is_current = row["version"] == ([version[0], version[1] // 10**9] if version else [])
        audio = (self._digests.of(place) if version else "") if is_current else None
        relative = self._relative(Utterance("", place)) if version else None
        return Entry(row["name"], place, relative, (*part, self._settings.values.get("channel")), version, audio)

    def _match(self, clips: Sequence[Utterance], had_no_channels: bool) -> dict[int, Entry]:
        """By the same place, else the same place as seen from here, else the same content if that has moved."""
        matches: dict[int, Entry] = {}
        free = dict(self.entries)

        def pair(key_of_entry: Any, key_of_clip: Any) -> None:
            candidates = defaultdict(list)
            for entry in free.values():
                candidates[key_of_entry(entry)].append(entry)
            for clip in reversed(clips) if free else ():
                found = [] if id(clip) in matches else candidates.get(key_of_clip(clip), [])
                if found:
                    entry = found.pop()
                    matches[id(clip)], entry.part = free.pop(entry.name), part_of(clip)

        size = 3 if had_no_channels else None
        pair(lambda entry: (entry.place, entry.part[:size]), lambda clip: (place_of(clip), part_of(clip)[:size]))
        pair(lambda entry: (entry.relative or "", entry.part), lambda clip: (self._relative(clip), part_of(clip)))
        free = {name: entry for name, entry in free.items() if entry.audio and not os.path.exists(entry.place)}
        names = {_last_name(entry.place) for entry in free.values()}
        pair(
            lambda entry: (_last_name(entry.place), entry.part, entry.audio),
            lambda clip: (
                name := _last_name(place_of(clip)),
                part_of(clip),
                name in names and self._digests.of(clip.audio),
            ),
        )
        return matches


def _last_name(place: str) -> str:
    """Of a file, or of a dataset's row."""
    return os.path.basename(place).rpartition(", ")[2]


def _read(path: Path) -> list[dict[str, Any]]:
    try:
        *lines, _ = path.read_text(encoding="utf-8").split("\n")  # A crash may have cut the last one short.
        return [dict(json.loads(line)) for line in lines if "\0" not in line]  # A power cut leaves zeros.
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError) as error:
        raise _damaged(path) from error


def _damaged(path: Path) -> UsageError:
    return UsageError(f"{path} is damaged, so finished work cannot be told. Delete it, and add --overwrite.")
