"""Manifests as rows of cells: CSV, TSV and JSON lines, as people save them."""

import csv
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...errors import UsageError
from .files import MAX_LINE_CHARACTERS, read_lines

Rows = Iterator[tuple[int, Sequence[Any]]]

_LINES_ABOVE_THE_HEADER = 30
_WELL_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
FILE_NAME = re.compile(r"\w\.(wav|flac|mp3|ogg|opus|m4a|webm|mp4|sph)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    """As `column_key` spells them."""
    rows: Rows
    """Line numbers and cells. A cell that a row lacks is None."""
    comma_separated: bool = False
    unit: str = "line"


@lru_cache(1024)
def column_key(name: str) -> str:
    """ "File Name " and "fileName" are both "filename"."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def read_table(path: Path, encoding: str | None, known_columns: Collection[str], *, verbatim: bool = False) -> Table:
    """The table in `path`, whose header is the first line with one of `known_columns`.

    With `verbatim`, quotes in a TSV are text, as in Common Voice, unless they come doubled or around every cell.
    """
    lines = read_lines(path, encoding)
    top = list(islice(lines, _LINES_ABOVE_THE_HEADER))
    first = next((line.strip() for line in top if line.strip()), "")
    if first.startswith("{") or (path.suffix.lower() in (".json", ".jsonl") and first):
        return _json_table(path, encoding, chain(top, lines), first)
    index, delimiter, header = _find_header(top, known_columns)
    cells = split_rows(path, chain(top[index + 1 :], lines), delimiter, index + 1, verbatim=verbatim)
    return Table(str(path), [column_key(name) for name in header], _regular(path, cells, header), delimiter == ",")


def table_of(name: str, rows: Sequence[dict[str, Any]]) -> Table:
    return _from_objects(name, lambda: enumerate(rows, 1), "item")


def split_rows(
    path: Path, lines: Iterator[str], delimiter: str, above: int = 0, *, verbatim: bool
) -> Iterator[tuple[int, list[str]]]:
    """The number and cells of each row in `lines`, which have so many lines `above` them."""
    if delimiter == "\t" or (verbatim and delimiter == "|"):
        return _line_rows(lines, above, delimiter, verbatim)
    return _csv_rows(path, lines, above, delimiter)


def _find_header(lines: list[str], known: Collection[str]) -> tuple[int, str, list[str]]:
    """The line with most known columns, then with most columns, then the first."""
    candidates = []
    for index, line in enumerate(lines):
        for delimiter in ",\t;|":
            cells = next(csv.reader([line.replace("\0", "")[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                candidates.append(
                    (len({column_key(cell) for cell in cells}.intersection(known)), index, delimiter, cells)
                )
    if not candidates:
        return len(lines), ",", []
    return max(candidates, key=lambda each: (each[0], 0 if each[0] else -each[1], len(each[3]), -each[1]))[1:]


def _csv_rows(path: Path, lines: Iterator[str], above: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    # Spaces after a closing quote would be a syntax error.
    trimmed = (line.rstrip(" \t\n") + "\n" for line in lines)
    reader, number = csv.reader(trimmed, delimiter=delimiter, strict=True, skipinitialspace=True), above + 1
    try:
        for cells in reader:
            if above + reader.line_num > number and any(_holds_a_row(cell, delimiter) for cell in cells):
                raise csv.Error("a quote that opens here takes in the next rows")
            yield number, cells
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {number}, is not valid CSV ({error}). Close each quote, and double those in text."
        ) from error


def _holds_a_row(cell: str, delimiter: str) -> bool:
    return "\n" in cell and delimiter in cell and FILE_NAME.search(cell) is not None


def _line_rows(lines: Iterator[str], above: int, delimiter: str, verbatim: bool) -> Iterator[tuple[int, list[str]]]:
    """One line is one row, whatever its quotes: sentences open them and leave them open."""
    for number, line in enumerate(lines, above + 1):
        cells = line.rstrip("\n").split(delimiter)
        if '"' in line:
            quoted = [_WELL_QUOTED.fullmatch(cell.strip(" ")) for cell in cells]
            are_text = verbatim and not (quoted[0] and any(quoted[1:]))
            cells = [
                match[1].replace('""', '"') if match and ('""' in match[1] or not are_text) else cell
                for cell, match in zip(cells, quoted, strict=True)
            ]
        yield number, cells


def _regular(path: Path, rows: Rows, header: list[str]) -> Rows:
    """Without empty rows and repeated headers, and each as wide as the header."""
    width = len(header)
    for number, cells in rows:
        if not "".join(cells).strip() or (cells[0] == header[0] and cells[:width] == header):
            continue
        if len(cells) > width and "".join(cells[width:]).strip():
            raise UsageError(
                f"{path}, line {number}, has {len(cells)} fields but the header has {width}. "
                "Take the separator out of the value, or in CSV put the value in double quotes."
            )
        if len(cells) < width and cells[-1].startswith('"') and cells[-1].count('"') % 2:
            raise UsageError(f"{path}, line {number}, ends inside a quoted value. Keep each row on one line.")
        yield number, cells if len(cells) >= width else [*cells, *[None] * (width - len(cells))]


def _json_table(path: Path, encoding: str | None, lines: Iterator[str], first: str) -> Table:
    """JSON lines, or one JSON list. Objects may differ in their keys, so the file is read twice."""
    if first.startswith("["):
        whole = _parsed(path, 1, "".join(lines))
        return _from_objects(path, lambda: enumerate(whole if isinstance(whole, list) else [whole], 1), "item")

    def objects() -> Iterator[tuple[int, Any]]:
        return ((n, _parsed(path, n, line)) for n, line in enumerate(read_lines(path, encoding), 1) if line.strip())

    return _from_objects(path, objects, "line")


def _from_objects(path: Path | str, objects: Any, unit: str) -> Table:
    spellings: dict[str, Any] = {}
    for number, row in objects():
        if not isinstance(row, dict):
            raise UsageError(f"{path}, {unit} {number}, is not a JSON object. Give one object per clip.")
        spellings.update(row)
    columns = list(dict.fromkeys(map(column_key, spellings)))
    positions = {name: columns.index(column_key(name)) for name in spellings}

    def rows() -> Rows:
        for number, row in objects():
            cells = [None] * len(columns)
            for name, value in row.items():
                cells[positions[name]] = value
            yield number, cells

    return Table(str(path), columns, rows(), unit=unit)


def _parsed(path: Path, number: int, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, reason = number + getattr(error, "lineno", 1) - 1, getattr(error, "msg", "nested too deeply")
        line = number if text.count("\n") <= 1 else line
        raise UsageError(f"{path}, line {line}, is not valid JSON ({reason}). Give one object per line.") from error
