"""The lines of a text file, however it was saved."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...errors import UsageError
from ...log import logger

MAX_LINE_CHARACTERS = 4_000_000
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UTF8_LETTER = re.compile(rb"[\xc3-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
# Western text has no run of four accented letters. Cyrillic, Greek and Chinese in their old encodings are little else.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")


def read_lines(path: Path) -> Iterator[str]:
    """Each line, with "\\n" for any line ending. UTF-8, UTF-16, UTF-32 and Windows-1252 are told apart."""
    number = 0
    try:
        with path.open(encoding=_encoding_of(path)) as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise UsageError(
                        f"{path}, line {number}, has {MAX_LINE_CHARACTERS:,} characters or more. Give each clip a line."
                    )
                # A mark also stands wherever two files were joined, and DOS ends a file with Ctrl-Z.
                yield line.lstrip("\ufeff\x1a")
    except UnicodeError as error:
        raise UsageError(f"{path} has broken characters after line {number}. Save it again as UTF-8.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}). Check the path and its permissions.") from error


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(64)
        if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
            return marked
        if b"\0" in head[:2]:
            return "utf-16-be" if head[0] == 0 else "utf-16-le"
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(partial(file.read, 1 << 20), b""), "utf-8"):
                pass
            return "utf-8"
        except UnicodeDecodeError:
            file.seek(0)
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), b""), 1):
            if _NOT_WESTERN.search(line) or (_UTF8_LETTER.search(line) and _is_utf8(line)):
                raise UsageError(
                    f"{path} is neither all UTF-8 nor Windows-1252, as line {number} shows. Save it again as UTF-8."
                )
    logger.warning("%s is not UTF-8, so it is read as Windows-1252. For a language that this lacks, convert it.", path)
    return "cp1252"


def _is_utf8(line: bytes) -> bool:
    return line.decode("utf-8", "ignore").encode() == line
