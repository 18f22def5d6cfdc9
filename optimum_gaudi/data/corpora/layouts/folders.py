"""Layouts with no table: LibriSpeech, and audio files with a .txt beside each or in one folder per class."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

from ....errors import UsageError
from ...audio.decoders import is_audio
from ...text.files import read_lines
from ...utterance import Utterance
from .common import SPLIT_NAME, Part, ReadOptions, at_first_depth

# A file with one of these endings is reported if it cannot be decoded. Any other counts only if its content is audio.
_AUDIO_SUFFIXES = frozenset(
    [
        ".wav",
        ".flac",
        ".mp3",
        ".ogg",
        ".oga",
        ".opus",
        ".aif",
        ".aiff",
        ".au",
        ".caf",
        ".sph",
        ".w64",
        ".m4a",
        ".m4b",
        ".aac",
        ".wma",
        ".amr",
        ".webm",
        ".mka",
        ".mp4",
        ".mkv",
        ".mov",
        ".avi",
    ]
)


def read_librispeech(root: Path, options: ReadOptions) -> list[Part]:
    """`split/speaker/chapter/ID.flac` with `speaker-chapter.trans.txt`; `root` may be any of those levels."""
    listings = at_first_depth(root, "*.trans.txt", 5)
    for given, only in ((options.audio_column, "audio"), (options.text_column, "text")):
        if listings and given not in (None, only):
            raise UsageError(f"{root} is a LibriSpeech corpus and has no column {given!r}. Drop --{only}_column_name.")
    splits = groupby(listings, key=lambda listing: listing.absolute().parent.parent.parent.name)
    return [Part(split, partial(_chapters, list(group), options, split)) for split, group in splits]


def _chapters(listings: list[Path], options: ReadOptions, split: str) -> Iterator[Utterance]:
    for listing in listings:
        chapter = listing.parent
        audio = (path for path in chapter.iterdir() if path.suffix.lower() in _AUDIO_SUFFIXES)
        files = {path.stem: path for path in sorted(audio, key=lambda path: path.suffix == ".flac")}
        for line in filter(str.strip, read_lines(listing, options.encoding)):
            id, *text = line.split(maxsplit=1)
            path, speaker = str(files.get(id, chapter / f"{id}.flac")), id.partition("-")[0]
            yield Utterance(
                id, path, "".join(text).strip(), split, channel=options.channel, label=speaker, speaker=speaker
            )


def read_loose_files(root: Path, options: ReadOptions) -> list[Part]:
    """Every audio file under `root`. A top folder named like a split is one."""
    files = list(_audio_files(root))
    if not files or (options.needs == "text" and not any(path.with_suffix(".txt").is_file() for path in files)):
        return []
    return [Part(None, partial(_loose, root, files, options))]


def _audio_files(root: Path) -> Iterator[Path]:
    seen = set()
    for folder, children, names in os.walk(root, followlinks=True):
        seen.add(os.path.realpath(folder))
        new = (name for name in children if os.path.realpath(os.path.join(folder, name)) not in seen)
        children[:] = sorted(name for name in new if not name.startswith((".", "__MACOSX")))
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() in _AUDIO_SUFFIXES or (
                path.suffix != ".txt" and path.is_file() and is_audio(str(path))
            ):
                yield path


def _loose(root: Path, files: list[Path], options: ReadOptions) -> Iterator[Utterance]:
    for path in files:
        folders = list(path.relative_to(root).parts[:-1])
        split = folders.pop(0) if folders and SPLIT_NAME.fullmatch(folders[0]) else None
        clip = Utterance(
            path.stem, str(path), split=split, channel=options.channel, label=folders[-1] if folders else None
        )
        if options.needs == "text" and path.with_suffix(".txt").is_file():
            clip.text = " ".join("".join(read_lines(path.with_suffix(".txt"), options.encoding)).split())
        yield clip
