"""A tar shard's clips, each with its audio. One that cannot be had keeps its place, and fails when it is opened."""

import gzip
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import groupby
from typing import IO, Any

from ....errors import first_line
from ....log import logger
from ....stores import ObjectError, StoreError, read
from ...audio.held import Held
from ...text.files import MAX_LINE_CHARACTERS
from ...text.tables import column_key, table_of
from ...utterance import Utterance
from ..json_lines import Lines, Row, member_in, rows_of
from ..layouts.cells import transcript
from ..layouts.common import ReadOptions
from ..layouts.rows import AUDIO_COLUMNS, PLACING_COLUMNS, utterances_in
from ..layouts.tree import AUDIO_SUFFIXES
from .finding import Archive
from .members import Member, members_of

_PICKLES, _TEXTS = (".pkl", ".pickle", ".pyd", ".pt", ".pth"), (".txt", ".text", ".transcript")
_DOCUMENTS = (".json", ".cls", *_TEXTS)
_NO_FIELDS = PLACING_COLUMNS | set(map(column_key, AUDIO_COLUMNS))
_TIMES = ("offset", "duration", "channelselector")


def listed_clips(archive: Archive, options: ReadOptions) -> list[Utterance] | None:
    """As its manifest has them, if it has one, and without their audio."""
    if not archive.manifest:
        return None
    rows, audio = _rows_of(archive, with_durations=True), cache(lambda stem: Held(f"{archive.place}/{stem}.audio"))
    return _Reader(archive, options, 0).clips_in(rows, [audio(_stem_of_member(row, archive)) for row in rows])


def clips_of(archive: Archive, options: ReadOptions, start: int = 0) -> Iterator[Utterance]:
    """From the byte `start` on. If the archive breaks off, a last clip in its name says so."""
    count, reader = 0, _Reader(archive, options, start)
    try:
        for count, clip in enumerate(reader.listed() if archive.manifest else reader.samples(), 1):  # noqa: B007
            yield clip
        if not count:
            raise ObjectError(f"{archive.place} holds no audio. Its members need endings such as .flac or .mp3.")
    except ObjectError as error:
        yield Utterance(archive.id, Held(archive.place, problem=str(error)))


class _Reader:
    def __init__(self, archive: Archive, options: ReadOptions, start: int) -> None:
        self._archive, self._options, self._start, self._count = archive, options, start, 0

    def samples(self) -> Iterator[Utterance]:
        """WebDataset's: neighbours whose names agree up to the file name's first dot."""
        others = []
        for key, group in groupby(self._whole_samples(), lambda member: _key_of(member[0])):
            found, wanted = list(group), self._options.audio_column
            members = dict(pairs := [(member.name, member.content) for member in found])
            audio = [pair for pair in pairs if _suffix(pair[0]) in AUDIO_SUFFIXES]
            audio = [pair for pair in audio if wanted in (None, "audio", pair[0][len(key) + 1 :])]
            pickle = next((name for name in members if _suffix(name) in _PICKLES), None)
            for name, held in audio:
                if held:
                    held.offset = found[0].offset
                yield self._sample(key, name, held, members, pickle)
            if pickle and not audio:
                yield self._failed(pickle, "is a pickle, which could run any code and is never loaded. Store the audio")
            others += [] if audio or pickle else list(members)
        if others:
            logger.warning(
                "Passed over in %s: %d files with no audio, as %s.", self._archive.place, len(others), others[0]
            )

    def listed(self) -> Iterator[Utterance]:
        """By a manifest, which may give a member several clips."""
        archive, unlisted = self._archive, []
        by_stem = defaultdict(list)
        for row in _rows_of(archive):
            by_stem[_stem_of_member(row, archive)].append(row)
        for name, held, offset in members_of(archive.place, self._read, self._start):
            if _suffix(name) in AUDIO_SUFFIXES:
                if held:
                    held.offset = offset
                own = by_stem.pop(os.path.splitext(name)[0], [])
                yield from self.clips_in(own, [held or self._link(name).audio] * len(own))
                unlisted += [] if own or archive.lines else [name]
                if archive.lines and not by_stem:
                    break
        for stem, own in () if self._start else by_stem.items():
            missing = self._failed(stem, f"is not there. Take it out of {archive.manifest}").audio
            yield from self.clips_in(own, [missing] * len(own))
        if unlisted:
            logger.warning(
                "Passed over in %s: %d that no manifest lists, as %s.", archive.place, len(unlisted), unlisted[0]
            )

    def _whole_samples(self) -> Iterator[Member]:
        """Where the archive breaks off, the sample before is given first, although it may lack its text."""
        try:
            yield from members_of(self._archive.place, self._read, self._start)
        except ObjectError:
            yield Member("\0", None)
            raise

    def _read(self, name: str, content: IO[bytes]) -> Any:
        self._count += 1
        if (suffix := _suffix(name)) in AUDIO_SUFFIXES:
            return Held(f"{self._archive.place}/{name}", [*self._archive.version[:2], self._count]).fill(content)
        return content.read(MAX_LINE_CHARACTERS) if suffix in _DOCUMENTS and not self._archive.manifest else None

    def _sample(self, key: str, name: str, held: Held | None, members: Row, pickle: str | None) -> Utterance:
        if held is None:
            return self._link(name)
        stem, options = os.path.splitext(name)[0], self._options
        found = {_suffix(each): each for base in (key, stem) for each in members if os.path.splitext(each)[0] == base}
        try:
            texts = {
                suffix: members[each].decode(options.encoding or "utf-8-sig")
                for suffix, each in found.items()
                if members[each] is not None and suffix in (_DOCUMENTS if options.needs else [".json"])
            }
            row = json.loads(texts.get(".json", "{}"))
            fields = {x: row[x] for x in row if column_key(x) not in _NO_FIELDS} if isinstance(row, dict) else {}
            (clip,) = self.clips_in([fields | {"id": stem, "audio_filepath": name}], [held], _TIMES)
        except (ValueError, RecursionError) as error:
            return self._failed(
                name, f"has a text or JSON that cannot be read ({first_line(error)}). Store it as UTF-8"
            )
        if (text := next((texts[each] for each in _TEXTS if each in texts), None)) is not None:
            clip.text = clip.text if options.text_column else transcript(" ".join(text.split()))
        clip.label = clip.label if options.label_column else clip.label or texts.get(".cls", "").strip() or None
        if options.needs and getattr(clip, options.needs) is None and pickle:
            return self._failed(
                pickle, "is a pickle, which could run any code and is never loaded. Store a .txt or .json"
            )
        return clip

    def clips_in(self, rows: Sequence[Row], audio: Sequence[Any], without: Iterable[str] = ()) -> list[Utterance]:
        """A manifest's columns, but for those that could only be understood by opening other files."""
        if not rows:
            return []
        left_out, options = {*_NO_FIELDS, *without}, replace(self._options, needs=None, audio_column=None)
        cells = [
            {name: row[name] for name in row if column_key(name) not in left_out}
            | {"audio_filepath": (row["audio_filepath"], own)}
            for row, own in zip(rows, audio, strict=True)
        ]
        return utterances_in(table_of(self._archive.manifest or str(audio[0]), cells), options, str, None)

    def _link(self, name: str) -> Utterance:
        return self._failed(name, "is a link, which one pass cannot follow. Pack the file itself")

    def _failed(self, name: str, problem: str) -> Utterance:
        place = f"{self._archive.place}/{name}"
        return Utterance(os.path.splitext(name)[0], Held(place, problem=f"{place} {problem}."))


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _key_of(name: str) -> str:
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _stem_of_member(row: Row, archive: Archive) -> str:
    """NeMo numbers the clips that share one."""
    if not isinstance(name := row.get("audio_filepath"), str):
        raise ObjectError(f"{archive.manifest} has a line that names no audio. Complete or delete it.")
    stem = os.path.splitext(name)[0]
    return re.sub(r"-sub\d+$", "", stem) if archive.kind == "NeMo" else stem


def _of_cut(cut: Row) -> Row:
    """Shar stores each cut's own samples, so it needs no times."""
    parts = sorted(cut.get("supervisions") or (), key=lambda each: each.get("start", 0))
    row = {key: value for each in (cut, *parts[:1]) for key, value in (each.get("custom") or {}).items()}
    row = {key: value for key, value in row.items() if column_key(key) not in _TIMES}
    if parts and all(each.get("text") is not None for each in parts):
        row["text"] = " ".join(each["text"] for each in parts)
    for key in ("speaker", "language"):
        row |= {key: values.pop()} if len(values := {each.get(key) for each in parts}) == 1 else {}
    return row | {"id": cut.get("id"), "audio_filepath": cut.get("id") and f"{cut['id']}.audio"}


def _rows_of(archive: Archive, with_durations: bool = False) -> list[Row]:
    """Of its manifest, each with its member as `audio_filepath`."""
    place = str(archive.manifest)
    if archive.lines:
        rows = (row for _, row in rows_of(place, archive.lines))
        return [row | {"audio_filepath": (member_in(row) or ("", ""))[1]} for row in rows]
    if archive.number is not None:
        lines = _lines_by_shard(place, str(archive.version[2:])).get(archive.number, Lines(0, 0))
        return [row for _, row in rows_of(place, lines) if row.get("shard_id") == archive.number]
    try:
        content = gzip.decompress(read(place)) if place.endswith(".gz") else read(place)
        rows = map(dict, map(json.loads, filter(bytes.strip, content.splitlines())))  # type: ignore[assignment]
        if archive.kind != "Shar":
            return list(rows)
        return [_of_cut(cut) | ({"duration": cut.get("duration")} if with_durations else {}) for cut in rows]
    except (ObjectError, StoreError):
        raise
    except (ValueError, OSError, EOFError, zlib.error, AttributeError, TypeError) as error:
        raise ObjectError(f"{place} is damaged ({first_line(error)}). Copy it again.") from None


@lru_cache(8)
def _lines_by_shard(place: str, version: str) -> dict[Any, Lines]:
    """For each `shard_id`, those from its first row to its last."""
    found: dict[Any, Lines] = {}
    for where, row in rows_of(place):
        if isinstance(number := row.get("shard_id"), int):
            found[number] = found.get(number, where)._replace(end=where.end)
    return found
