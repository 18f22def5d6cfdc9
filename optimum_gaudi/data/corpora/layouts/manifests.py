"""Layouts that are tables of file names: audio folders, Common Voice and NeMo."""

import re
from collections.abc import Iterable
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

from ....errors import UsageError, some_of
from ...text.files import read_lines
from ...text.tables import FILE_NAME, column_key, read_table
from ...utterance import Utterance
from .arrow import read_parquet
from .common import SPLIT_NAME, AudioLocator, Part, ReadOptions
from .ljspeech import ljspeech_table
from .own_outputs import is_own_table, is_report
from .rows import AUDIO_COLUMNS, known_columns, utterances_in
from .tree import TABLE_SUFFIXES, Tree, outermost

_COMMON_VOICE_SPLITS = ("train", "dev", "test", "validated", "other", "invalidated")
_LINES_TO_TELL_BY = 40


def read_manifest_file(tree: Tree, options: ReadOptions) -> list[Part]:
    if not (path := tree.root).is_file() or path.suffix.lower() not in TABLE_SUFFIXES:
        return []
    return [Part(None, partial(_read, path, None), [path])]


def read_audio_folder(tree: Tree, options: ReadOptions) -> list[Part]:
    """A `metadata` file at the top, or one in each split's folder."""
    found = [path for path in tree.named("metadata.*", 3) if path.suffix.lower() in TABLE_SUFFIXES]
    found = [path for path in found if path.suffix.lower() != ".json" or _is_nemo(path, options)]
    found = outermost([path for path in found if not is_own(path, options)])
    rivals = [path for path, following in pairwise(found) if path.parent == following.parent]
    if rivals:
        names = " and ".join(path.name for path in found if path.parent == rivals[0].parent)
        raise UsageError(f"{rivals[0].parent} has {names}. Name the one to read in place of the folder.")
    splits = [None if path.parent == tree.root else path.parent.name for path in found]
    return [Part(split, partial(_read, path, split), [path]) for path, split in zip(found, splits, strict=True)]


def read_named_manifests(tree: Tree, options: ReadOptions) -> list[Part]:
    """NeMo's JSON lines under any name, and tables of audio that are named after a split."""
    parts, root = [], tree.root
    for path in tree.named("*", 1) + [path for path in tree.named("*manifest*.json*", 2) if path.parent != root]:
        name = re.sub(r"[-_.]?manifests?[-_.]?", "", path.stem, flags=re.IGNORECASE)
        split = name or (path.parent.name if path.parent != root else None)
        is_named = path.suffix.lower() in (".csv", ".tsv", ".jsonl") and (not split or SPLIT_NAME.fullmatch(split))
        if (_is_nemo(path, options) or (is_named and lists_audio(path, options))) and not is_own(path, options):
            parts.append(Part(split, partial(_read, path, split), [path]))
    return parts


def read_common_voice(tree: Tree, options: ReadOptions) -> list[Part]:
    """One locale: its folder, the release's folder if it has no other, or one of its TSV files."""
    if (root := tree.root).is_file():
        is_release = root.suffix.lower() == ".tsv" and root.stem.lower() != "metadata" and _has_clips(root)
        return [Part(None, partial(_read_common_voice, root, None), [root])] if is_release else []
    order = {name: position for position, name in enumerate(_COMMON_VOICE_SPLITS)}
    files = [path for path in tree.named("*.tsv", 3) if path.stem.lower() in order or SPLIT_NAME.fullmatch(path.stem)]
    files = [path for path in files if _has_clips(path) and lists_audio(path, options) and not is_own(path, options)]
    files = sorted(outermost(files), key=lambda path: order.get(path.stem.lower(), len(order)))
    if len(locales := sorted({path.parent for path in files})) > 1:
        raise UsageError(f"{root} holds the locales {some_of([each.name for each in locales])}. Name one's folder.")
    return [Part(path.stem, partial(_read_common_voice, path, path.stem), [path]) for path in files]


def lists_audio(path: Path, options: ReadOptions) -> bool:
    """Whether a table may be a manifest. A broken one may, and reading it will say what is wrong."""
    try:
        if any(map(FILE_NAME.search, islice(read_lines(path, options.encoding), _LINES_TO_TELL_BY))):
            return True
        columns = read_table(path, options.encoding, known_columns(options)).columns
    except UsageError:
        return True
    return not set(columns).isdisjoint(map(column_key, [*AUDIO_COLUMNS, options.audio_column or "audio"]))


def is_own(path: Path, options: ReadOptions) -> bool:
    try:
        top = "".join(islice(read_lines(path, "utf-8"), 1)) if path.suffix.lower() != ".parquet" else ""
    except UsageError:
        return False
    return is_own_table(path, set(re.findall(r"\w+", top)))


def _has_clips(table: Path) -> bool:
    return (table.parent / "clips").is_dir()


def _read_common_voice(path: Path, split: str | None, options: ReadOptions) -> Iterable[Utterance]:
    table = read_table(path, options.encoding, known_columns(options), verbatim=True)
    in_clips = AudioLocator(path.parent / "clips", options.audio_root)

    def locate(name: str) -> str:
        # The first releases leave the ending out, and edited copies put the folder in.
        return in_clips(re.sub(r"^(\./)?clips[/\\]", "", name if "." in name else f"{name}.mp3"))

    clips = utterances_in(table, options, locate, split)
    if (listing := path.parent / "clip_durations.tsv").is_file():
        pairs = (line.split()[:2] for line in read_lines(listing, options.encoding) if len(line.split()) >= 2)
        seconds = {name.rpartition(".")[0]: int(length) / 1000 for name, length in pairs if length.isdecimal()}
        for clip in clips:
            clip.stated_duration = seconds.get(clip.id, clip.stated_duration)
    return clips


def _read(path: Path, split: str | None, options: ReadOptions) -> Iterable[Utterance]:
    if path.suffix.lower() == ".parquet":
        return read_parquet([path], split, options)
    locate = AudioLocator(path.parent, options.audio_root)
    if table := ljspeech_table(path, options):
        return utterances_in(table, options, locate, split)
    table = read_table(path, options.encoding, known_columns(options))
    if is_report(table.columns) and options.needs == "text" and options.text_column is None:
        raise UsageError(
            f"{path} is a report of evaluate, whose column text is a model's. Name the corpus, or add "
            "--text_column_name reference."
        )
    return utterances_in(table, options, locate, split)


def _is_nemo(path: Path, options: ReadOptions) -> bool:
    if path.suffix.lower() not in (".json", ".jsonl") or not path.is_file():
        return False
    try:
        return any("audio_filepath" in line for line in islice(read_lines(path, options.encoding), 5))
    except UsageError:  # Any JSON file may lie beside the audio.
        return False
