"""From a table's rows to utterances."""

import math
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from ....errors import UsageError, some_of
from ...text.tables import Table, column_key
from ...utterance import StoredAudio, Utterance
from .common import SPLIT_NAME, ReadOptions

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


def known_columns(options: ReadOptions) -> set[str]:
    named = (options.audio_column, options.text_column, options.label_column)
    return {column_key(name) for name in (*AUDIO_COLUMNS, *_TEXT_COLUMNS, *_LABEL_COLUMNS, *filter(None, named))}


def audio_column(table: Table, options: ReadOptions) -> int:
    # "audio" is what `datasets` calls the column that it makes from `file_name`.
    given = None if options.audio_column == "audio" and "audio" not in table.columns else options.audio_column
    return _column(table, given, AUDIO_COLUMNS, "audio")  # type: ignore[return-value]


def utterances_in(
    table: Table, options: ReadOptions, locate: Callable[[str], str], split: str | None
) -> Iterator[Utterance]:
    """Audio cells are paths, which `locate` resolves, or pairs of a name and `StoredAudio`."""
    if not table.columns:
        return
    audio = audio_column(table, options)
    text = _column(table, options.text_column, _TEXT_COLUMNS, "text" if options.needs == "text" else None)
    label = _column(table, options.label_column, _LABEL_COLUMNS, "label" if options.needs == "label" else None)
    needed = {"text": text, "label": label, None: audio}[options.needs]
    speaker = _column(table, None, _SPEAKER_COLUMNS)
    id, row_split, offset, duration = (_column(table, None, [name]) for name in ("id", "split", "offset", "duration"))
    channel = _column(table, None, ["channel_selector"])
    folder_splits: dict[str, str | None] = {}

    for number, cells in table.rows:
        source: str | StoredAudio
        name, source = cells[audio] if isinstance(cells[audio], tuple) else (_string(cells[audio]), "")
        if not name or cells[needed] is None:  # type: ignore[index]
            column = table.columns[needed if name else audio]  # type: ignore[index]
            raise UsageError(f"{table.name}, {table.unit} {number}, has no {column}. Complete or delete the row.")
        folder, _, file = name.replace("\\", "/").rpartition("/")
        clip = Utterance(_string(file.rpartition(".")[0] or file), source or locate(name), channel=options.channel)
        try:
            if text is not None and cells[text] is not None:
                clip.text = _string(cells[text]).replace("\xa0", " ").replace("\0", "")
            if duration is not None:
                clip.stated_duration = _number(cells[duration], "duration")
            if offset is not None:
                clip.offset = _segment_start(cells[offset], cells[duration or 0], table.comma_separated)
            if channel is not None and options.channel is None and cells[channel] not in (None, "", "average"):
                clip.channel = int(_number(cells[channel], "channel_selector") or 0)
            if label is not None and (options.needs == "label" or isinstance(cells[label], str | int)):
                clip.label = sys.intern(_string(cells[label])) or None
            if speaker is not None:
                clip.speaker = sys.intern(str(cells[speaker] if cells[speaker] is not None else "").strip()) or None
            if id is not None:
                clip.id = _string(cells[id]) or clip.id
            clip.split = split or (None if row_split is None else sys.intern(_string(cells[row_split]).lower()) or None)
        except ValueError as error:
            raise UsageError(f"{table.name}, {table.unit} {number}, {error}") from None
        if clip.split is None and row_split is None:
            # As in `datasets`, a manifest at the top may keep its splits in folders.
            if folder not in folder_splits:
                folders = [] if folder.startswith("/") else folder.split("/")
                folder_splits[folder] = next(filter(SPLIT_NAME.fullmatch, folders), None)
            clip.split = folder_splits[folder]
        yield clip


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


def _string(cell: Any) -> str:
    if type(cell) is not str:
        if isinstance(cell, list | dict):
            raise ValueError(f"has a {type(cell).__name__} where text belongs. Name another column.")
        return "" if cell is None else str(cell)
    if cell.isascii():
        return cell.strip()
    # JSON can spell half a surrogate pair, which no file or terminal takes.
    return unicodedata.normalize("NFC", cell.encode(errors="replace").decode()).strip().strip("\u200b")


def _number(cell: Any, name: str) -> float | None:
    try:
        value = float(cell)
    except (TypeError, ValueError, OverflowError):
        if not (written := _string(cell)):
            return None
        value = float(written.replace(",", ".")) if re.fullmatch(r"\d*,\d+([eE][-+]?\d+)?", written) else math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"has the {name} {str(cell)[:40]!r}. Write a plain number such as 12.5, or leave it empty.")
    return value


def _segment_start(offset: Any, duration: Any, comma_separated: bool) -> float | None:
    """A segment's times decide what is heard, so no header can correct a wrong guess."""
    for cell in (offset, duration) if comma_separated else ():
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", _string(cell)):
            raise ValueError(
                f"has the time {cell!r}, whose comma may mark decimals or thousands. Write it with a point."
            )
    return _number(offset, "offset")
