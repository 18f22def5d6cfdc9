"""What a transcript was made from: which part of which audio, by its place and by its content."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..checkpoints.identity import file_digest
from ..data.utterance import Utterance
from ..log import logger
from ..workers.patience import allow_reading


def place_of(clip: Utterance) -> str:
    return os.path.abspath(clip.audio) if isinstance(clip.audio, str) else str(clip.audio)


def part_of(clip: Utterance) -> tuple[Any, ...]:
    """What tells apart the clips of one file."""
    path = Path(place_of(clip))
    own_id = None if clip.id.endswith((path.stem, path.name)) else clip.id
    return own_id, clip.offset, clip.offset is not None and clip.stated_duration, clip.channel


def distinct(clips: Sequence[Utterance]) -> list[Utterance]:
    kept = list({(place_of(clip), part_of(clip)): clip for clip in clips}.values())
    if len(kept) < len(clips):
        logger.warning("%d clips repeat others exactly, and are written once.", len(clips) - len(kept))
    return kept


def version_of(source: object) -> list[int] | None:
    """A file's size and time."""
    try:
        return [(status := os.stat(source)).st_size, status.st_mtime_ns] if isinstance(source, str) else None
    except (OSError, ValueError):
        return None


class Digests:
    """A file is read only if its path, size or time is not one whose digest is known."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], str] = {}

    def remember(self, path: str, version: Sequence[int] | None, digest: str | None) -> None:
        if version and digest:
            self._known[(path, *version)] = digest

    def of(self, source: Any) -> str | None:
        """None for a file that cannot be read."""
        if not isinstance(source, str):
            return source.digest()
        if (version := version_of(source)) is None:
            return None
        if (key := (os.path.abspath(source), *version)) not in self._known:
            allow_reading(version[0])
            try:
                self._known[key] = file_digest(source)
            except OSError:
                return None
        return self._known[key]
