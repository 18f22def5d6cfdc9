"""LJSpeech: `id|text|normalised text` with no header, and quotes that are text."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ....errors import UsageError
from ...text.files import read_lines
from ...text.tables import FILE_NAME, Table, column_key, split_rows
from .common import Omission, ReadOptions
from .rows import known_columns

_LINES_TO_TELL_BY = 40


def ljspeech_table(path: Path, options: ReadOptions) -> Table | None:
    """None for a table with a header. Beside `wavs/`, a spreadsheet may have saved it with another separator."""
    folder = "wavs/" if (path.parent / "wavs").is_dir() else ""
    top = list(islice(read_lines(path, options.encoding), _LINES_TO_TELL_BY))
    for delimiter in "|\t;," if folder else "|":
        sample: list[list[str]] = []
        with suppress(UsageError):
            sample += (list(cells) for _, cells in split_rows(path, iter(top), delimiter, verbatim=True))
        found = (len(cells) > 1 and os.path.isfile(path.parent / _file_of(cells[0], folder)) for cells in sample)
        if (first := next((index for index, is_clip in enumerate(found) if is_clip), None)) is None:
            continue
        above = {column_key(cell) for cells in sample[:first] for cell in cells}
        if above & known_columns(options) or (delimiter != "|" and any(map(_has_text, sample[:first]))):
            return None
        rows = _rows(path, options, delimiter, folder, sample[first:])
        return Table(str(path), ["filename", "normalizedtext", "rawtext", "speaker"], rows)
    return None


def _rows(
    path: Path, options: ReadOptions, delimiter: str, folder: str, sample: list[list[str]]
) -> Iterator[tuple[int, list[str | None]]]:
    width = max(map(len, sample))
    sizes = [sum(len("".join(cells[index : index + 1])) for cells in sample) for index in range(width)]
    # Corpora of several voices have a short column for the speaker.
    texts = [index for index in range(1, width) if 2 * sizes[index] >= max(sizes[1:])]
    speaker = next((index for index in range(1, width) if index not in texts), width)
    for number, cells in split_rows(path, read_lines(path, options.encoding), delimiter, verbatim=True):
        if not "".join(cells).strip():
            continue
        file = _file_of(cells[0], folder)
        if not _has_text(cells) and not os.path.isfile(path.parent / file):
            options.leave_out(Omission("row", f"{path}, line {number}", "with neither audio nor text"))
            continue
        if len(cells) > width or (len(cells) < width and delimiter in ";,"):
            raise UsageError(
                f"{path}, line {number}, has {len(cells)} fields where others have {width}. Separate them with bars, "
                "and put none in the text."
            )
        full: list[str | None] = [*cells, *[None] * (width + 1 - len(cells))]
        raw, normalised = full[texts[0]], full[texts[-1]]
        yield number, [file, normalised or raw, raw, full[speaker]]


def _has_text(cells: list[str]) -> bool:
    return bool("".join(cells[1:]).strip())


def _file_of(id: str, folder: str) -> str:
    return f"{'' if '/' in id else folder}{id.strip()}{'' if FILE_NAME.search(id) else '.wav'}"
