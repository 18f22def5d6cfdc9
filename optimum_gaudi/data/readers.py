"""One reader per corpus layout. Each returns None for a folder that is not in its layout."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError
from .utterance import Utterance

_AUDIO_COLUMNS = ("file_name", "audio", "path")
_TEXT_COLUMNS = ("text", "sentence", "transcription", "transcript")
_SPLIT_FOLDERS = ("train", "validation", "dev", "test")


@dataclass(frozen=True)
class Columns:
    """A manifest's column names; None looks for the usual ones."""

    audio: str | None = None
    text: str | None = None
    with_text: bool = True


def read_librispeech(root: Path, columns: Columns) -> list[Utterance] | None:
    """`split/speaker/chapter/ID.flac` with `speaker-chapter.trans.txt`; `root` may be any of those levels."""
    listings = sorted(path for depth in range(5) for path in root.glob("*/" * depth + "*.trans.txt"))
    if not listings:
        return None
    for given, only in ((columns.audio, "audio"), (columns.text, "text")):
        if given not in (None, only):
            raise UsageError(f"{root} is a LibriSpeech corpus and has no column {given!r}. Drop --{only}_column_name.")
    utterances = []
    for listing in listings:
        chapter = listing.parent
        files = {path.stem: path for path in sorted(chapter.iterdir(), key=lambda path: path.suffix == ".flac")}
        split = chapter.absolute().parent.parent.name
        for line in filter(str.strip, _read_text(listing).splitlines()):
            id, *text = line.split(maxsplit=1)
            utterances.append(Utterance(id, files.get(id, chapter / f"{id}.flac"), "".join(text).strip(), split))
    return utterances


def read_audio_folder(root: Path, columns: Columns) -> list[Utterance] | None:
    """A `metadata.csv` with paths relative to it. Splits are its `split` column, or folders with one each."""
    if root.is_file():
        return list(_read_manifest(root, columns, None)) if root.suffix.lower() == ".csv" else None
    if (root / "metadata.csv").is_file():
        return list(_read_manifest(root / "metadata.csv", columns, None))
    manifests = sorted(root.glob("*/metadata.csv"))
    if not manifests:
        return None
    return [row for manifest in manifests for row in _read_manifest(manifest, columns, manifest.parent.name)]


def _read_manifest(path: Path, columns: Columns, folder_split: str | None) -> Iterator[Utterance]:
    rows = _csv_rows(path)
    _, header = next(rows, (0, []))
    if not header:
        return
    header = [name.strip() for name in header]
    audio = _column(path, header, columns.audio, _AUDIO_COLUMNS, "--audio_column_name")
    text = _column(path, header, columns.text, _TEXT_COLUMNS, "--text_column_name") if columns.with_text else None
    for line, cells in rows:
        if len(cells) != len(header):
            raise UsageError(
                f"{path}, line {line}, has {len(cells)} fields but the header has {len(header)}. "
                "Put text that holds a comma in double quotes."
            )
        row = dict(zip(header, cells, strict=True))
        file = Path(row[audio].strip())
        # As in `datasets`, a manifest at the top may also keep its splits in folders.
        split_folder = next((part for part in file.parts[:-1] if part in _SPLIT_FOLDERS), None)
        split = row.get("split", "").strip() or folder_split or split_folder
        yield Utterance(row.get("id", "").strip() or file.stem, path.parent / file, text and row[text], split)


def _csv_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(_read_text(path)), strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {reader.line_num}, is not valid CSV ({error}). Close each quote, and double those in text."
        ) from error


def _column(path: Path, header: list[str], given: str | None, usual: Sequence[str], flag: str) -> str:
    # "audio" is what `datasets` calls the column that it makes from `file_name`.
    wanted = usual if given is None or (given == "audio" and given in usual) else (given,)
    for name in wanted:
        if name in header:
            return name
    raise UsageError(
        f"{path} has no column {' or '.join(map(repr, wanted))}; its columns are {', '.join(header)}. "
        f"Name the right one with {flag}."
    )


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 (byte {error.start}). Save it again as UTF-8.") from error
