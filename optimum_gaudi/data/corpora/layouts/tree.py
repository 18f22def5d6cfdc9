"""The files under a corpus's folder. Hidden ones are never among them."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from ...audio.decoders import is_audio
from .own_outputs import UNFINISHED

# A file with one of these endings is reported if it cannot be decoded. Any other counts only if its content is audio.
AUDIO_SUFFIXES = frozenset(
    f".{name}"
    for name in "wav flac mp3 ogg oga opus aif aiff au caf sph w64 m4a m4b aac wma amr webm mka mp4 mkv mov avi".split()  # noqa: SIM905
)
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")
NEVER_AUDIO = frozenset(
    f".{name}"
    for name in "txt csv tsv json jsonl parquet arrow lab textgrid srt vtt md xml npy pt safetensors png jpg".split()  # noqa: SIM905
)


class Folder(NamedTuple):
    path: Path
    names: list[str]
    """Of its files, in order."""

    def audio(self, names: list[str] | None = None) -> Iterator[str]:
        for name in self.names if names is None else names:
            if (suffix := os.path.splitext(name)[1].lower()) in AUDIO_SUFFIXES or (
                suffix not in NEVER_AUDIO and is_audio(os.path.join(self.path, name))
            ):
                yield name


class Tree:
    """It keeps the paths of what may be a manifest, and walks again for the audio. A file's tree holds nothing."""

    def __init__(self, root: Path, without: Path | None = None) -> None:
        self.root, self.has_audio, self._without = root, False, without
        self.unlistable: dict[str, str] = {}
        """The folders that could not be entered, and why."""
        self._documents: list[Path] = []
        for folder, names in self.walk():
            for name in map(str.lower, names):
                self.has_audio = self.has_audio or name[name.rfind(".") :] in AUDIO_SUFFIXES
            self._documents += (folder / name for name in names if _may_be_a_manifest(name.lower()))

    def walk(self) -> Iterator[Folder]:
        def note(error: OSError) -> None:
            self.unlistable[error.filename] = str(error.strerror)

        seen = {os.path.realpath(self._without)} if self._without else set()
        for folder, children, names in os.walk(self.root, onerror=note, followlinks=True) if self.root.is_dir() else ():
            seen.add(os.path.realpath(folder))
            new = (name for name in children if os.path.realpath(os.path.join(folder, name)) not in seen)
            children[:] = sorted(name for name in new if not name.startswith((".", "__MACOSX")))
            yield Folder(Path(folder), sorted(name for name in names if not name.startswith(".")))

    def named(self, pattern: str, depths: int) -> list[Path]:
        """The files of the first so many levels whose name matches, in any case."""
        deepest = len(self.root.parts) + depths
        return [
            path for path in self._documents if len(path.parts) <= deepest and fnmatchcase(path.name.lower(), pattern)
        ]


def outermost(paths: list[Path]) -> list[Path]:
    """Without those that lie in a folder below another's."""
    folders = {path.parent for path in paths}
    return [path for path in paths if folders.isdisjoint(path.parent.parents)]


def _may_be_a_manifest(name: str) -> bool:
    return name.endswith((*TABLE_SUFFIXES, ".trans.txt")) or name in ("wav.scp", UNFINISHED)
