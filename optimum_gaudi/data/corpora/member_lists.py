"""Manifests that are read in parts: runs of rows that name the members of one tar shard, and blocks of other rows."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...stores import ObjectError, checked, is_url, join, split
from ..text.tables import column_key, table_of
from ..utterance import Utterance
from .archives.finding import Archive
from .json_lines import Lines, Row, member_in, rows_of, runs_of
from .layouts.common import AudioLocator, ReadOptions
from .layouts.rows import PLACING_COLUMNS, utterances_in
from .remote import Stores

_ROWS_PER_BLOCK = 1000


@dataclass(frozen=True)
class Block:
    place: str
    lines: Lines
    locate: Callable[[str], str]

    def clips(self, options: ReadOptions) -> list[Utterance]:
        pairs = list(rows_of(self.place, self.lines))
        table = table_of(self.place, [row for _, row in pairs])
        rows = ((where.number, cells) for (where, _), (_, cells) in zip(pairs, table.rows, strict=True))
        return utterances_in(replace(table, rows=rows, unit="line"), options, self.locate, None)


def first_row(place: str) -> Row | None:
    """If `place` is JSON lines whose rows can be understood without opening the files that they name."""
    if place.lower().endswith((".jsonl", ".json")) and (is_url(place) or os.path.isfile(place)):
        with suppress(ObjectError, StopIteration), closing(rows_of(place)) as rows:  # type: ignore[type-var]
            _, row = next(rows)
            return row if PLACING_COLUMNS.isdisjoint(map(column_key, row)) else None
    return None


def names_members(place: str) -> bool:
    """A folder that a tar was unpacked into may have kept its name."""
    member = member_in(first_row(place) or {})
    return member is not None and not os.path.isdir(os.path.join(os.path.dirname(place), member[0]))


def parts_of(place: str, options: ReadOptions, stores: Stores) -> Iterator[Archive | Block]:
    """In one pass, which keeps no row."""
    folder, on_disk = split(place)[0], AudioLocator(Path(place).parent, options.audio_root)
    version = stores.version_of(place)

    def locate(name: str) -> str:
        if not is_url(place) or options.audio_root:
            return stores.check(on_disk(name), place)
        return stores.check(checked(name if is_url(name) or name[0] == "/" else join(folder, name)), place)

    for shard, lines in runs_of(place, lambda row: (member_in(row) or [None])[0], _ROWS_PER_BLOCK):
        if shard is None:
            yield Block(place, lines, locate)
        else:
            own = stores.hold(tar := locate(shard)).version or [0, ""]
            yield Archive(tar, [*own, *version, lines.start], "members", place, lines=lines)
