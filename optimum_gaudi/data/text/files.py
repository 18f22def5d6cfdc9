"""The lines of a text file, however it was saved."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import charset_normalizer

from ...errors import UsageError
from ...log import logger

MAX_LINE_CHARACTERS = 4_000_000
# In order of preference. The first two need a byte-order mark.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]
# The library's default, 0.2, gives up on short French lines among file names.
_TOLERATED_MESS = 0.55
_REMEDY = "Name its encoding with --encoding, or save it again as UTF-8."


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each line, with "\\n" for any line ending. Without an `encoding`: UTF-8, UTF-16, UTF-32 or Windows-1252."""
    number = 0
    try:
        with path.open(encoding=encoding or _encoding_of(path)) as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise UsageError(
                        f"{path}, line {number}, has {MAX_LINE_CHARACTERS:,} characters or more. Give each clip a line."
                    )
                # A mark also stands wherever two files were joined, and DOS ends a file with Ctrl-Z.
                yield line.lstrip("\ufeff\x1a")
    except UnicodeError as error:
        raise UsageError(f"{path} has broken characters after line {number}. {_REMEDY}") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}). Check the path and its permissions.") from error


def _encoding_of(path: Path) -> str:
    data = path.read_bytes()
    # Offered to every file, UTF-16 without a mark would now and then win over UTF-8, as Chinese.
    candidates = ["utf_32", "utf_16_be" if data[0] == 0 else "utf_16_le"] if b"\0" in data[:2] else _ENCODINGS
    matches = charset_normalizer.from_bytes(data, cp_isolation=candidates, threshold=_TOLERATED_MESS)
    plausible = {name for match in matches for name in match.could_be_from_charset}
    if (encoding := next((name for name in candidates if name in plausible), candidates[-1])) != "cp1252":
        return encoding
    for number, line in enumerate(data.splitlines(), 1):
        if not line.isascii() and (not plausible or line.decode("utf-8", "ignore").encode() == line):
            raise UsageError(f"{path} is neither all UTF-8 nor Windows-1252, as line {number} shows. {_REMEDY}")
    logger.warning("%s is not UTF-8, so it is read as Windows-1252. If it is not that, add --encoding.", path)
    return encoding
