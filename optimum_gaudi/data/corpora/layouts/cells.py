"""A table's cells as text, numbers and times. A ValueError's message follows the row's place."""

import math
import re
import unicodedata
from functools import lru_cache
from typing import Any

_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):([0-5]\d(?:[.,]\d+)?)")


def string(cell: Any) -> str:
    if type(cell) is not str:
        if isinstance(cell, list | dict):
            raise ValueError(f"has a {type(cell).__name__} where text belongs. Name another column.")
        return "" if cell is None else str(cell)
    if cell.isascii():
        return cell.strip()
    # JSON can spell half a surrogate pair, which no file or terminal takes.
    return unicodedata.normalize("NFC", cell.encode(errors="replace").decode()).strip().strip("\u200b")


def transcript(cell: Any) -> str:
    return string(cell).replace("\xa0", " ").replace("\0", "")


def number(cell: Any, name: str) -> float | None:
    try:
        value = float(cell)
    except (TypeError, ValueError, OverflowError):
        if not (written := string(cell)):
            return None
        value = float(written.replace(",", ".")) if re.fullmatch(r"\d*,\d+([eE][-+]?\d+)?", written) else math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"has the {name} {str(cell)[:40]!r}. Write a plain number such as 12.5, or leave it empty.")
    return value


def seconds(cell: Any, column: str, comma_may_group: bool = False) -> float | None:
    """A number, in milliseconds if the `column` says so, or a time such as 1:02:03.5."""
    return (_shared_seconds if type(cell) in (str, float) else _seconds)(cell, column, comma_may_group)


def _seconds(cell: Any, column: str, comma_may_group: bool) -> float | None:
    if type(cell) is str and ":" in cell and (clock := _CLOCK.fullmatch(cell.strip())):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    if comma_may_group and re.fullmatch(r"[1-9]\d{0,2},\d{3}", string(cell)):
        raise ValueError(f"has the time {cell!r}, whose comma may mark decimals or thousands. Write it with a point.")
    value = number(cell, column)
    return value / 1000 if value and column.endswith("ms") else value


# Manifests round their times, so a million rows have few different ones and can share the objects.
_shared_seconds = lru_cache(32_768)(_seconds)
