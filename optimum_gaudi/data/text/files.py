"""The lines of a text file, however it was saved."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import chardet

from ...errors import UsageError

MAX_LINE_CHARACTERS = 4_000_000
# Code pages share their bytes. A wrong guess of chardet's can lead the right one by nearly 0.1 in confidence.
_CLEAR_LEAD = 0.15
_NO_TEXT = re.compile(rb"[\x01-\x06\x0e-\x19]")
# More than the bytes of a code page spell in UTF-8 by chance: an accent inside a word, or a run of other letters.
_UTF8_TEXT = re.compile(r"[a-z][\xc0-\u024f\u2019]|[\xc0-\u024f][a-z]|(?:[^\x00-\x7f] ?){6}")


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each line, with "\\n" for any line ending. `encoding` is that of a file which does not show its own."""
    number = 0
    try:
        with path.open(encoding=_encoding_of(path, encoding)) as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise UsageError(
                        f"{path}, line {number}, has {MAX_LINE_CHARACTERS:,} characters or more. Give each clip a line."
                    )
                # A mark also stands wherever two files were joined, and DOS ends a file with Ctrl-Z.
                yield line.lstrip("\ufeff\x1a")
    except UnicodeError as error:
        raise UsageError(
            f"{path} has broken characters after line {number}. Name its encoding with --encoding, or save it as UTF-8."
        ) from error
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}). Check the path and its permissions.") from error


def _encoding_of(path: Path, named: str | None) -> str:
    """The one that chardet finds. Where the bytes could as well be other letters, only a `named` one is taken."""
    if named is not None and named.lower().startswith("utf"):
        return named
    data = path.read_bytes()
    best, *others = chardet.detect_all(
        data, ignore_threshold=True, max_bytes=len(data) + 1, prefer_superset=True, exclude_encodings=["utf-7", "hz"]
    )
    if best["encoding"] is None and named is None and _NO_TEXT.search(data):
        raise UsageError(f"{path} is not text, or is UTF-16 without its mark. Save it as UTF-8.")
    found = best["encoding"] or "utf-8"  # A stray control character is enough for it to say "binary".
    if found.lower().startswith(("utf-16", "utf-32", "utf-8-sig")):
        return found
    if named is None and (found == "utf-8" or data.isascii()):
        return found
    lines = [(number, line) for number, line in enumerate(data.splitlines(), 1) if not line.isascii()]
    for number, line in lines:
        if "\ufffd" not in (text := line.decode("utf-8", "replace")) and _UTF8_TEXT.search(text):
            raise UsageError(
                f"{path}, line {number}, is in UTF-8, and other text is in {named or 'another encoding'}. "
                "Save all of it as UTF-8, and drop any --encoding."
            )
    close = [found, *(each["encoding"] for each in others if each["confidence"] > best["confidence"] - _CLEAR_LEAD)]
    text = data.decode(found, "replace")
    alike = [name for name in close if name and data.decode(name, "replace") == text]
    if named is None and alike != close:
        (number, line), found = lines[0], next((name for name in alike if name.startswith("Windows")), found)
        raise UsageError(
            f"{path} is not UTF-8, and its bytes fit several encodings. If line {number} reads "
            f"{line.decode(found, 'replace')[-80:]!r}, add --encoding {found}. "
            "If not, name another or save it as UTF-8."
        )
    return named or found
