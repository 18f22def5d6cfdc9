"""Kaldi data directories and fairseq manifests."""

import math
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from ....errors import UsageError
from ...text.files import read_lines
from ...utterance import Utterance
from .cells import transcript
from .common import AudioLocator, Omission, Part, ReadOptions
from .tree import Tree, outermost

_Entries = dict[str, tuple[int, str]]


def read_kaldi(tree: Tree, options: ReadOptions) -> list[Part]:
    """A data directory, or a folder of them, one for each split."""
    root = tree.root
    listings = [root] if root.name == "wav.scp" else outermost(tree.named("wav.scp", 3))
    splits = [None if root in (path, path.parent) else path.parent.name for path in listings]
    return [Part(split, partial(_kaldi, path, split), [path]) for path, split in zip(listings, splits, strict=True)]


def _kaldi(listing: Path, split: str | None, options: ReadOptions) -> Iterator[Utterance]:
    folder, recordings = listing.parent, _entries(listing, options)
    for id, (number, entry) in recordings.items():
        if entry.endswith("|") or entry.startswith("|"):
            raise UsageError(
                f"{listing}, line {number}: {id} is a shell command ({entry.strip('| ').split(' ')[0]} ...), and "
                "commands are never run. Write the audio to files, and list their paths."
            )
        if entry in ("", "-") or re.search(r"\.ark:\d+$", entry):
            raise UsageError(f"{listing}, line {number}: {id} is not an audio file. List the path of one.")
    # Relative paths start at the recipe's folder, some way above.
    first = next((entry for _, entry in recordings.values()), "")
    above = (folder, *folder.absolute().parents[:3], Path())
    locate = AudioLocator(next((base for base in above if (base / first).is_file()), folder), options.audio_root)
    texts, speakers = (
        _entries(folder / "text", options, options.needs == "text"),
        _entries(folder / "utt2spk", options, False),
    )
    labels = _entries(folder / (options.label_column or "utt2spk"), options, options.needs == "label")
    segments = _entries(folder / "segments", options, False)
    for id, (number, _) in texts.items():
        if id not in (segments or recordings):
            options.leave_out(Omission("row", f"{folder / 'text'}, line {number}", "with no audio"))
    segmented = {entry.split()[0] for _, entry in segments.values() if entry}
    for id, (number, _) in recordings.items() if segments else ():
        if id not in segmented:
            options.leave_out(Omission("row", f"{listing}, line {number}", "with no segment"))

    for id, (number, entry) in (segments or recordings).items():
        recording, start, seconds = _segment(folder, number, entry, recordings) if segments else (id, None, None)
        text, speaker, label = (table[id][1] if id in table else None for table in (texts, speakers, labels))
        if options.needs == "text" and text is None:
            raise UsageError(f"{folder / 'text'} has no line for {id}. Add one, or delete the utterance.")
        audio = locate(recordings[recording][1])
        yield Utterance(id, audio, text and transcript(text), split, start, seconds, options.channel, label, speaker)


def _entries(path: Path, options: ReadOptions, required: bool = True) -> _Entries:
    """Each key's line number, and the rest of its line."""
    entries: _Entries = {}
    for number, line in enumerate(read_lines(path, options.encoding) if required or path.is_file() else (), 1):
        if words := line.split(maxsplit=1):
            if words[0] in entries:
                raise UsageError(f"{path}, line {number}, repeats the id {words[0]}. Give each line its own.")
            entries[words[0]] = number, "".join(words[1:]).strip()
    return entries


def _segment(folder: Path, number: int, entry: str, recordings: _Entries) -> tuple[str, float, float | None]:
    try:
        recording, *times = entry.split()
        start, end = (float(time.replace(",", ".")) for time in times)
        if recording in recordings and 0 <= start < math.inf and (start <= end < math.inf or end == -1):
            return recording, start, None if end == -1 else round(end - start, 6)
    except ValueError:
        pass
    raise UsageError(
        f"{folder / 'segments'}, line {number}, is wrong. Give an id, an id from wav.scp, a start and an end."
    )


def read_fairseq(tree: Tree, options: ReadOptions) -> list[Part]:
    """`SPLIT.tsv`: a root folder, then paths with sample counts. `SPLIT.wrd` has the text, line for line."""
    files = {tree.root: None} if tree.root.is_file() else {path: path.stem for path in tree.named("*.tsv", 1)}
    found = (each for each in files.items() if _is_fairseq(each[0], options))
    return [Part(split, partial(_fairseq, path, split), [path]) for path, split in found]


def _is_fairseq(path: Path, options: ReadOptions) -> bool:
    top = list(islice(read_lines(path, options.encoding), 2)) if path.suffix.lower() == ".tsv" else []
    return len(top) == 2 and "\t" not in top[0].rstrip() and re.fullmatch(r"[^\t]+\t\d+\s*", top[1]) is not None


def _fairseq(path: Path, split: str | None, options: ReadOptions) -> Iterator[Utterance]:
    folder, *rows = (line.strip() for line in read_lines(path, options.encoding))
    names, locate = [row.split("\t")[0] for row in rows if row], AudioLocator(path.parent, options.audio_root)
    texts: list[str | None] = [None] * len(names)
    if options.needs == "text":
        words, letters = path.with_suffix(".wrd"), path.with_suffix(".ltr")
        source = letters if letters.is_file() and not words.is_file() else words
        lines = (
            line.replace(" ", "").replace("|", " ") if source == letters else line
            for line in read_lines(source, options.encoding)
        )
        texts = [transcript(line) for line in lines]
        if len(texts) < len(names) or any(texts[len(names) :]):
            raise UsageError(
                f"{source} has {len(texts)} lines for the {len(names)} clips of {path}. Give one for each."
            )
    for name, text in zip(names, texts, strict=False):
        audio = locate(f"{folder}/{name}" if folder and not name.startswith("/") else name)
        yield Utterance(Path(audio).stem, audio, text, split, channel=options.channel)
