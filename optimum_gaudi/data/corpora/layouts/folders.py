"""Layouts with no table: LibriSpeech, and audio files with a .txt beside each or in one folder per class."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from ....errors import UsageError
from ...text.files import read_lines
from ...text.scripts import read_script
from ...utterance import Utterance
from .cells import transcript
from .common import SPLIT_NAME, Omission, Part, ReadOptions
from .own_outputs import digest_of, own_texts
from .tree import AUDIO_SUFFIXES, Folder, Tree


def read_librispeech(tree: Tree, options: ReadOptions) -> list[Part]:
    """`split/speaker/chapter/ID.flac` with `speaker-chapter.trans.txt`; the root may be any of those levels."""
    listings = tree.named("*.trans.txt", 5)
    for given, only in ((options.audio_column, "audio"), (options.text_column, "text")):
        if listings and given not in (None, only):
            raise UsageError(
                f"{tree.root} is a LibriSpeech corpus and has no column {given!r}. Drop --{only}_column_name."
            )
    splits = groupby(listings, key=lambda listing: listing.absolute().parent.parent.parent.name)
    return [Part(split, partial(_chapters, files := list(group), split), files) for split, group in splits]


def _chapters(listings: list[Path], split: str, options: ReadOptions) -> Iterator[Utterance]:
    for listing in listings:
        chapter = listing.parent
        audio = (path for path in chapter.iterdir() if path.suffix.lower() in AUDIO_SUFFIXES)
        files = {path.stem: path for path in sorted(audio, key=lambda path: path.suffix == ".flac")}
        for line in filter(str.strip, read_lines(listing, options.encoding)):
            id, *text = line.split(maxsplit=1)
            path, speaker = str(files.get(id, chapter / f"{id}.flac")), id.partition("-")[0]
            yield Utterance(
                id, path, transcript("".join(text)), split, channel=options.channel, label=speaker, speaker=speaker
            )


def loose_clips(root: Path, folder: Folder, names: Sequence[str], options: ReadOptions) -> Iterator[Utterance]:
    """Of the audio files `names`. A folder on the way that is named like a split is one, and the last is the class."""
    folders = list(folder.path.relative_to(root).parts)
    if split := next(filter(SPLIT_NAME.fullmatch, folders), None):
        folders.remove(split)
    texts = {name[:-4]: name for name in folder.names if name[-4:].lower() == ".txt" and options.needs == "text"}
    in_any_case = {stem.casefold(): name for stem, name in texts.items()}
    stems = {os.path.splitext(name)[0] for name in names}
    own, unproven = own_texts(folder.path) if texts else (set(), set())
    for name in names:
        stem = os.path.splitext(name)[0]
        label = folders[-1] if folders else None
        clip = Utterance(stem, str(folder.path / name), split=split, channel=options.channel, label=label)
        nearly = in_any_case.get(stem.casefold(), "")
        if text := texts.get(stem) or texts.get(name) or (nearly[:-4] not in stems and nearly):
            path = folder.path / text
            script = read_script(list(read_lines(path, options.encoding)))
            if own and digest_of(path.read_bytes()) in own:
                options.leave_out(Omission("file", str(path), "that optimum-gaudi wrote"))
            elif text[:-4] in unproven:
                why = "that optimum-gaudi wrote (delete the hidden .journal beside them once they are corrected)"
                options.leave_out(Omission("file", str(path), why))
            else:
                clip.text = transcript(" ".join(said for _, said in script))
                clip.script = tuple(part for part in script if part[0])
        yield clip
