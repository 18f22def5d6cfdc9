"""From a table's rows to utterances."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ....errors import UsageError, some_of
from ...text.tables import Table, column_key
from ...utterance import StoredAudio, Utterance
from .cells import number, seconds, string, transcript
from .common import SPLIT_NAME, Omission, ReadOptions
from .excerpts import settle_channels, settle_starts

AUDIO_COLUMNS = (
    "file_name",
    "audio_filepath",
    "audio",
    "path",
    "audio_path",
    "file_path",
    "wav_filename",
    "file",
    "wav",
)
_TEXT_COLUMNS = ("text", "sentence", "transcription", "transcript", "normalized_text")
_LABEL_COLUMNS = ("label", "class", "category")
_SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id")
_LANGUAGE_COLUMNS = ("language", "lang", "locale")
_UNITS = ("", "time", "s", "sec", "seconds", "times", "ms", "timems")
_START_COLUMNS = [name + unit for name in ("start", "begin") for unit in _UNITS if name + unit != "starts"]
_END_COLUMNS = [name + unit for name in ("end", "stop") for unit in _UNITS]
PLACING_COLUMNS = {*_START_COLUMNS, *_END_COLUMNS, "channel"}
"""Only the files themselves can show whether these pick a part of them."""
_TOTAL = re.compile(r"((grand|sub) ?)?totals?|sum|summe|gesamt|totaal|totale|celkem|итого|合计|合計|average|mean", re.I)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def known_columns(options: ReadOptions) -> set[str]:
    named = (options.audio_column, options.text_column, options.label_column)
    return {column_key(name) for name in (*AUDIO_COLUMNS, *_TEXT_COLUMNS, *_LABEL_COLUMNS, *filter(None, named))}


def audio_column(table: Table, options: ReadOptions) -> int:
    # "audio" is what `datasets` calls the column that it makes from `file_name`.
    given = None if options.audio_column == "audio" and "audio" not in table.columns else options.audio_column
    return _column(table, given, AUDIO_COLUMNS, "audio")  # type: ignore[return-value]


def utterances_in(
    table: Table, options: ReadOptions, locate: Callable[[str], str], split: str | None
) -> list[Utterance]:
    """Audio cells are paths, which `locate` resolves, or pairs of a name and `StoredAudio`."""
    if not table.columns:
        return []
    layout, clips, channels = _Columns(table, options), [], []
    for row, cells in table.rows:
        place = f"{table.name}, {table.unit} {row}"
        try:
            if layout.is_total(cells, locate):
                options.leave_out(Omission("row", place, "that are totals"))
                continue
            clips.append(clip := layout.clip(cells, locate))
            clip.split = split or layout.split_of(cells)
            if layout.channel is not None:
                channels.append(sys.intern(re.sub(r"[.,]0+$", "", string(cells[layout.channel]))))
        except ValueError as error:
            raise UsageError(f"{place}, {error}") from None
    if layout.start is not None and layout.offset is None:
        settle_starts(clips, table.name, options)
    if layout.channel is not None:
        settle_channels(clips, channels, table.name, options)
    # NeMo gives the first segment of a recording no offset.
    if segmented := {clip.audio for clip in clips if clip.offset is not None}:
        for clip in clips:
            clip.offset = 0.0 if clip.offset is None and clip.audio in segmented else clip.offset
    return clips


class _Columns:
    """Where a table has each field."""

    def __init__(self, table: Table, options: ReadOptions) -> None:
        self._table, self._options, needs = table, options, options.needs
        self.audio = audio_column(table, options)
        self.text = _column(table, options.text_column, _TEXT_COLUMNS, "text" if needs == "text" else None)
        self.label = _column(table, options.label_column, _LABEL_COLUMNS, "label" if needs == "label" else None)
        self.needed: Any = {"text": self.text, "label": self.label, None: self.audio}[needs]
        self.speaker, self.language = (_column(table, None, names) for names in (_SPEAKER_COLUMNS, _LANGUAGE_COLUMNS))
        self.id, self.split, self.offset, self.duration, self.selector = (
            _column(table, None, [name]) for name in ("id", "split", "offset", "duration", "channel_selector")
        )
        self.start, self.end = _column(table, None, ["offset", *_START_COLUMNS]), _column(table, None, _END_COLUMNS)
        is_chosen = options.channel is not None or self.selector is not None
        self.channel = None if is_chosen else _column(table, None, ["channel"])
        origins = ["recording", "recording_id", *["source"] * (column_key("source_span") in table.columns)]
        self.recording = _column(table, None, origins)
        self._folder_splits: dict[str, str | None] = {}

    def is_total(self, cells: Sequence[Any], locate: Callable[[str], str]) -> bool:
        """A spreadsheet's row of sums, with a word for that or with figures alone."""
        if not isinstance(name := cells[self.audio] or "", str) or "." in name:
            return False
        if name := name.strip():
            return _TOTAL.fullmatch(name.rstrip(": ")) is not None and not os.path.isfile(locate(name))
        words = [word for cell in cells if (word := string(cell))]
        is_named = any(_TOTAL.fullmatch(word.rstrip(": ")) for word in words)
        is_untold = self.needed == self.audio or not string(cells[self.needed])
        return is_named or (is_untold and bool(words) and all(re.fullmatch(r"[\d.,:]+", word) for word in words))

    def clip(self, cells: Sequence[Any], locate: Callable[[str], str]) -> Utterance:
        source: str | StoredAudio
        name, source = cells[self.audio] if isinstance(cells[self.audio], tuple) else (string(cells[self.audio]), "")
        if not name or cells[self.needed] is None:
            raise ValueError(
                f"has no {self._table.columns[self.needed if name else self.audio]}. Complete or delete the row."
            )
        file, options = name.replace("\\", "/").rpartition("/")[2], self._options
        clip = Utterance(string(file.rpartition(".")[0] or file), source or locate(name), channel=options.channel)
        if self.text is not None and cells[self.text] is not None:
            clip.text = transcript(cells[self.text])
        if self.duration is not None or self.start is not None:
            clip.offset, clip.stated_duration = self._times(cells)
        if self.selector is not None and options.channel is None and cells[self.selector] not in (None, "", "average"):
            clip.channel = int(number(cells[self.selector], "channel_selector") or 0)
        if self.label is not None and (options.needs == "label" or isinstance(cells[self.label], str | int)):
            clip.label = sys.intern(string(cells[self.label])) or None
        if self.speaker is not None:
            clip.speaker = (
                sys.intern(str(cells[self.speaker] if cells[self.speaker] is not None else "").strip()) or None
            )
        if self.language is not None and isinstance(cells[self.language], str):
            clip.language = sys.intern(string(cells[self.language])) or None
        if self.recording is not None and isinstance(cells[self.recording], str | int):
            clip.recording = sys.intern(string(cells[self.recording])) or None
        if self.id is not None:
            clip.id = string(cells[self.id]) or clip.id
        return clip

    def split_of(self, cells: Sequence[Any]) -> str | None:
        if self.split is not None:
            return sys.intern(string(cells[self.split]).lower()) or None
        # As in `datasets`, a manifest at the top may keep its splits in folders.
        name = cells[self.audio][0] if isinstance(cells[self.audio], tuple) else string(cells[self.audio])
        if (folder := name.replace("\\", "/").rpartition("/")[0]) not in self._folder_splits:
            inside = folder.removeprefix(os.path.join(os.path.dirname(os.path.abspath(self._table.name)), ""))
            folders = [] if inside.startswith("/") else inside.split("/")
            self._folder_splits[folder] = next(filter(SPLIT_NAME.fullmatch, folders), None)
        return self._folder_splits[folder]

    def _times(self, cells: Sequence[Any]) -> tuple[float | None, float | None]:
        """The offset and the duration. A segment's decide what is read, so no header can correct a wrong guess."""
        is_segment = self.start is not None and not _DATE.match(string(cells[self.start]))

        def time(index: int | None) -> float | None:
            doubtful = is_segment and self._table.comma_separated
            return None if index is None else seconds(cells[index], self._table.columns[index], doubtful)

        start, duration = time(self.start) if is_segment else None, time(self.duration)
        if is_segment and (duration is None or self.offset is None) and (end := time(self.end)) is not None:
            if end < (start := start or 0.0):
                raise ValueError(f"ends at {end:g} s, before its start at {start:g} s. Correct one of them.")
            duration = round(end - start, 6)
        return start, duration


def _column(table: Table, given: str | None, usual: Any, required_as: str | None = None) -> int | None:
    wanted = usual if given is None else (given,)
    for key in map(column_key, wanted):
        if table.columns.count(key) > 1:
            raise UsageError(f"{table.name} has two columns called {key}. Rename or delete one.")
        if key in table.columns:
            return table.columns.index(key)
    if required_as is None:
        return None
    raise UsageError(
        f"{table.name} has no column {' or '.join(map(repr, wanted[:4]))}; its columns are "
        f"{some_of([name[:40] for name in table.columns], 20)}. Name the right one with --{required_as}_column_name."
    )
