"""A manifest of JSON lines that is read a part at a time, from a disk or a store."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...errors import first_line
from ...stores import ObjectError, reaching

Row = dict[str, Any]
_MEMBER = re.compile(r"(.+?\.(?:tar|tgz|tar\.(?:gz|bz2|xz)))/(.+)", re.IGNORECASE)
_BYTES_PER_REQUEST = 4 << 20


class Lines(NamedTuple):
    start: int
    end: int
    """In bytes."""
    number: int = 1
    """That of the first."""


def rows_of(place: str, lines: Lines | None = None) -> Iterator[tuple[Lines, Row]]:
    """Each with where it stands. Empty lines are passed over."""
    start, end, first = lines or (0, None, 1)
    with reaching(place) as files, files.open(place, "rb", block_size=_BYTES_PER_REQUEST) as file:
        file.seek(start)
        for number, line in enumerate(_lines(file, None if end is None else end - start), first):
            where, start = Lines(start, start + len(line), number), start + len(line)
            try:
                if line.strip():
                    yield where, dict(json.loads(line))
            except (ValueError, TypeError, RecursionError) as error:
                raise ObjectError(
                    f"{place}, line {number}, is not a JSON object in UTF-8 ({first_line(error)}). Correct it."
                ) from None


def _lines(file: Any, size: int | None) -> Iterator[bytes]:
    """fsspec's own `readline` copies a whole block for each."""
    if size is not None:
        yield from file.read(size).splitlines(keepends=True)
    while size is None and (block := file.read(_BYTES_PER_REQUEST)):
        yield from (block + file.readline()).splitlines(keepends=True)


def runs_of(place: str, key: Callable[[Row], Any], most: int) -> Iterator[tuple[Any, Lines]]:
    """The runs of rows with one key. Those whose key is None have up to `most` rows."""
    run, own, count = None, None, 0
    for where, row in rows_of(place):
        if run and (key(row) != own or (own is None and count == most)):
            yield own, run
            run = None
        run, own, count = (run._replace(end=where.end), own, count + 1) if run else (where, key(row), 1)
    if run:
        yield own, run


def member_in(row: Row) -> tuple[str, str] | None:
    """The tar shard and its member, if the row's audio is written as `shard.tar/member`."""
    found = isinstance(name := row.get("audio_filepath"), str) and _MEMBER.fullmatch(name)
    return (found[1], found[2]) if found else None
