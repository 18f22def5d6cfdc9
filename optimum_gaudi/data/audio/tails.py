"""A file from some byte on, as a file of its own."""

import io
import os
import zlib
from dataclasses import dataclass, replace
from typing import Any

_TAGS = (b"TAG", b"APETAG", b"ID3", b"id3 ", b"LIST", b"LYRICS")


@dataclass(frozen=True, slots=True)
class Tail:
    """Bytes `start` to `end` of a file, or of its content."""

    source: str | bytes
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start

    def after(self, count: int) -> "Tail":
        return replace(self, start=min(self.start + count, self.end))

    def open(self) -> Any:
        """It has no name, or the libraries would go by that."""
        if isinstance(self.source, bytes):
            return _Window(io.BytesIO(self.source), self.start, len(self))
        file = io.FileIO(os.open(self.source, os.O_RDONLY | getattr(os, "O_BINARY", 0)))
        return _Window(file, self.start, len(self)) if self.start else file

    def head(self, count: int) -> bytes:
        with self.open() as file:
            return file.read(min(count, len(self)))

    def is_tag(self) -> bool:
        """Whether it starts as the tags do that editors append to a file."""
        return self.head(8).lstrip(b"\0").startswith(_TAGS)

    def holds_more_than(self, count: int) -> bool:
        """Whether it has more than `count` bytes of content. Padding has next to none."""
        return len(self) > count and len(zlib.compress(self.head(4 * count + 2**18))) > count


class _Window(io.RawIOBase):
    def __init__(self, file: Any, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: self._size - self._position])
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
