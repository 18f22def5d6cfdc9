"""Layouts that are tables of file names: audio folders, Common Voice and NeMo."""

import re
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path

from ....errors import UsageError, some_of
from ...text.files import read_lines
from ...text.tables import read_table
from ...utterance import Utterance
from .arrow import read_parquet
from .common import SPLIT_NAME, AudioLocator, Part, ReadOptions, at_first_depth, visible
from .rows import known_columns, utterances_in

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")
_COMMON_VOICE_SPLITS = ("train", "dev", "test", "validated", "other", "invalidated")


def read_manifest_file(path: Path, options: ReadOptions) -> list[Part]:
    if not path.is_file() or path.suffix.lower() not in _SUFFIXES:
        return []
    return [Part(None, partial(_read, path, options, None))]


def read_audio_folder(root: Path, options: ReadOptions) -> list[Part]:
    """A `metadata` file at the top, or one in each split's folder."""
    found = [path for path in at_first_depth(root, "[mM]etadata.*", 3) if path.suffix.lower() in _SUFFIXES]
    found = [path for path in found if path.suffix != ".json" or _is_nemo(path, options)]
    for path in found:
        if len(rivals := [other.name for other in found if other.parent == path.parent]) > 1:
            raise UsageError(f"{path.parent} has {' and '.join(rivals)}. Name the one to read in place of the folder.")
    splits = [None if path.parent == root else path.parent.name for path in found]
    return [Part(split, partial(_read, path, options, split)) for path, split in zip(found, splits, strict=True)]


def read_named_manifests(root: Path, options: ReadOptions) -> list[Part]:
    """NeMo's JSON lines under any name, and tables named after a split. Other tables may be anything."""
    parts = []
    for path in visible(root.glob("*.*")) + visible(root.glob("*/*manifest*.json*")):
        name = re.sub(r"[-_.]?manifests?[-_.]?", "", path.stem) or (path.parent.name if path.parent != root else None)
        is_table = path.suffix.lower() in (".csv", ".tsv", ".jsonl")
        if _is_nemo(path, options) or (is_table and (name is None or SPLIT_NAME.fullmatch(name))):
            parts.append(Part(name, partial(_read, path, options, name)))
    return parts


def read_common_voice(root: Path, options: ReadOptions) -> list[Part]:
    """One locale: its folder, the release's folder if it has no other, or one of its TSV files."""
    if root.is_file():
        is_release = root.suffix == ".tsv" and root.stem != "metadata" and (root.parent / "clips").is_dir()
        return [Part(None, partial(_read_common_voice, root, options, None))] if is_release else []
    locales = [clips.parent for clips in at_first_depth(root, "clips", 3) if _common_voice_files(clips.parent)]
    if len(locales) > 1:
        raise UsageError(f"{root} holds the locales {some_of([each.name for each in locales])}. Name one's folder.")
    files = _common_voice_files(locales[0]) if locales else []
    return [Part(path.stem, partial(_read_common_voice, path, options, path.stem)) for path in files]


def _common_voice_files(folder: Path) -> list[Path]:
    return [path for name in _COMMON_VOICE_SPLITS if (path := folder / f"{name}.tsv").is_file()]


def _read_common_voice(path: Path, options: ReadOptions, split: str | None) -> Iterable[Utterance]:
    table = read_table(path, options.encoding, known_columns(options), verbatim=True)
    in_clips = AudioLocator(path.parent / "clips", options.audio_root)

    def locate(name: str) -> str:
        # The first releases leave the ending out, and edited copies put the folder in.
        return in_clips(re.sub(r"^clips[/\\]", "", name if "." in name else f"{name}.mp3"))

    clips = list(utterances_in(table, options, locate, split))
    if (listing := path.parent / "clip_durations.tsv").is_file():
        pairs = (line.split()[:2] for line in read_lines(listing, options.encoding) if len(line.split()) >= 2)
        seconds = {name.rpartition(".")[0]: int(length) / 1000 for name, length in pairs if length.isdecimal()}
        for clip in clips:
            clip.stated_duration = seconds.get(clip.id, clip.stated_duration)
    return clips


def _read(path: Path, options: ReadOptions, split: str | None) -> Iterable[Utterance]:
    if path.suffix.lower() == ".parquet":
        return read_parquet([path], options, split)
    table = read_table(path, options.encoding, known_columns(options))
    clips = list(utterances_in(table, options, AudioLocator(path.parent, options.audio_root), split))
    # NeMo gives the first segment of a recording no offset.
    if segmented := {clip.audio for clip in clips if clip.offset is not None}:
        for clip in clips:
            clip.offset = 0.0 if clip.offset is None and clip.audio in segmented else clip.offset
    return clips


def _is_nemo(path: Path, options: ReadOptions) -> bool:
    if path.suffix.lower() not in (".json", ".jsonl") or not path.is_file():
        return False
    try:
        return any("audio_filepath" in line for line in islice(read_lines(path, options.encoding), 5))
    except UsageError:  # Any JSON file may lie beside the audio.
        return False
