"""What made each output, so that a rerun skips what is done and overwrites nothing else."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...checkpoints import Checkpoint
from ...checkpoints.identity import digest_of_all
from ...data.corpora.inputs import Names
from ...data.utterance import Utterance
from ...errors import UsageError
from ...log import logger
from ..precision import FLOATING_POINT
from .sources import Digests, part_of, place_of, version_of
from .writing import encoded, replace_file

_FORMAT = 2
EARLIER_BEHAVIOUR: Mapping[str, Any] = {"row_languages": False, "vad_and_fallback": False}
"""For each setting that some release lacked, what that release did. A job that it began goes on so."""
ONE_CLIP, MANY_CLIPS = "one clip", "a line per clip"


@dataclass(slots=True)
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
    """The digest of the transcript that was aligned."""


class Journal:
    """A hidden file of JSON lines beside the output: the settings, then an entry for each clip, ahead of its result."""

    def __init__(self, path: Path, settings: Mapping[str, Any], clips: Sequence[Utterance], overwrite: bool) -> None:
        self.path, self._digests, self.settings = path, Digests(), dict(settings)
        header, *rows = _read(path) or [{}]
        self.ending: str | None = "stopped" if header.get("format") == 1 else rows[-1].get("ending") if rows else None
        """How the last run ended: "finished", "stopped", or None for a crash."""
        try:
            self._model = self._model_now(header.get("model", {}))
            difference = self._difference(header, clips, overwrite) if header else None
            entries = [self._upgraded(row) if header["format"] == 1 else Entry(**row) for row in rows if "name" in row]
        except UsageError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise _damaged(path) from error
        if difference and not overwrite:
            raise UsageError(
                f"The results in {path.parent} were made with {difference}. "
                "Choose another --output, or add --overwrite."
            )
        self.last_name = entries[-1].name if entries else None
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
        if entry.text != self._text_of(clip):
            return False
        if (digest := self._digests.of(clip.audio)) is not None and entry.audio in (digest, ""):
            entry.place, entry.relative = place_of(clip), self._relative(clip)
            entry.version, entry.audio = version_of(clip.audio), digest
            return True
        return False

    def start(self) -> None:
        header = {"format": _FORMAT, "settings": self.settings, "model": self._model}
        ending = [{"ending": self.ending}] if self.ending else []
        rows = [header, *map(asdict, self.entries.values()), *ending]
        replace_file(self.path, encoded("".join(json.dumps(row) + "\n" for row in rows)))

    def note(self, clip: Utterance, name: str, output: str) -> None:
        version = version_of(clip.audio)
        audio = self._digests.of(clip.audio) if version == self._versions[id(clip)] else None  # It changed meanwhile.
        where = place_of(clip), self._relative(clip), part_of(clip)
        self._append(asdict(Entry(name, *where, version, audio, self._language_of(clip), output, self._text_of(clip))))

    def end(self, ending: str) -> None:
        self._append({"ending": ending})

    def _append(self, row: Mapping[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def _language_of(self, clip: Utterance) -> str | None:
        return clip.language if self.settings.get("row_languages") else None

    def _text_of(self, clip: Utterance) -> str | None:
        return digest_of_all([ascii(clip.text)]) if self.settings.get("task") == "align" else None

    def _relative(self, clip: Utterance) -> str | None:
        with suppress(ValueError):  # On another drive.
            return (
                Path(os.path.relpath(clip.audio, self.path.parent)).as_posix() if isinstance(clip.audio, str) else None
            )
        return None

    def _model_now(self, before: Mapping[str, Any]) -> dict[str, Any]:
        for path, (*version, digest) in before.get("files", {}).items():
            self._digests.remember(path, version, digest)
        paths = map(os.path.abspath, Checkpoint(self.settings["model"]).files(self.settings.get("language")))
        files: dict[str, Any] = {path: [*(version_of(path) or ()), self._digests.of(path) or ""] for path in paths}
        return {"digest": digest_of_all([each[-1] for each in files.values()]), "files": files}

    def _difference(self, header: Mapping[str, Any], clips: Sequence[Utterance], overwrite: bool) -> str | None:
        if header["format"] > _FORMAT:
            raise UsageError(f"{self.path} was written by a newer release of optimum_gaudi. Upgrade the package.")
        before = {"precision": FLOATING_POINT, **EARLIER_BEHAVIOUR, **header["settings"]}
        if header["format"] == 1:  # It knew a model by its path, and a lone clip by its source.
            if before.get("input") == json.dumps([place_of(clips[0]), *part_of(clips[0])[:3]]):
                before["input"] = ONE_CLIP
        elif header["model"]["digest"] != self._model["digest"]:
            is_retrained = before["model"] == self.settings["model"]
            return f"another model ({before['model']}{', whose files have changed since' if is_retrained else ''})"
        else:
            before["model"] = self.settings["model"]
        for name, value in EARLIER_BEHAVIOUR.items() if not overwrite else ():
            if before[name] == value != self.settings.get(name, value):
                logger.info("An earlier release began this job, so it goes on with %s set to %s.", name, value)
                self.settings[name] = value
        changed = (name for name in self.settings if before.get(name) != self.settings[name])
        return next((f"another {name} ({before.get(name)})" for name in changed), None)

    def _upgraded(self, row: Mapping[str, Any]) -> Entry:
        """Format 1 went by a file's size and whole seconds. A dataset's row gets the digest that it next shows."""
        (place, *part), version = json.loads(row["source"]), version_of(json.loads(row["source"])[0])
        is_current = row["version"] == ([version[0], version[1] // 10**9] if version else [])
        audio = (self._digests.of(place) if version else "") if is_current else None
        relative = self._relative(Utterance("", place)) if version else None
        return Entry(row["name"], place, relative, (*part, self.settings.get("channel")), version, audio)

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
        return [dict(json.loads(line)) for line in lines]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError) as error:
        raise _damaged(path) from error


def _damaged(path: Path) -> UsageError:
    return UsageError(f"{path} is damaged, so finished work cannot be told. Delete it, and add --overwrite.")
