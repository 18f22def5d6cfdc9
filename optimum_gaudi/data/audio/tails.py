"""A file from some byte on, as a file of its own."""

import io
import os
import threading
import weakref
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

_SMALL = 1 << 20
_TAGS = (b"TAG", b"APETAG", b"ID3", b"id3 ", b"LIST", b"LYRICS")


class FileContent:
    """An open file that is read by slices, as bytes are, and from any thread. Once closed, it reads as empty."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size, self._lock = file, file.seek(0, os.SEEK_END), threading.Lock()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        with self._lock, suppress(ValueError):
            self._file.seek(span.start)
            return self._file.read(span.stop - span.start)
        return b""

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets a small file's bytes, and opens a large one again, which may have no name."""
        if self._size <= _SMALL:
            return bytes, (self[0 : self._size],)
        return _opened_again, (f"/proc/{os.getpid()}/fd/{self._file.fileno()}",)


def _opened_again(path: str) -> FileContent:
    weakref.finalize(content := FileContent(file := io.FileIO(path)), file.close)
    return content


Content = bytes | FileContent


@dataclass(frozen=True, slots=True)
class Tail:
    """Bytes `start` to `end` of a file, or of its content."""

    source: str | Content
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start

    def after(self, count: int) -> "Tail":
        return Tail(self.source, min(self.start + count, self.end), self.end)

    def open(self) -> Any:
        """It has no name, or the libraries would go by that."""
        if not isinstance(self.source, str):
            return _Window(self.source, self.start, len(self))
        file = io.FileIO(os.open(self.source, os.O_RDONLY | getattr(os, "O_BINARY", 0)))
        return _Window(FileContent(file), self.start, len(self), file) if self.start else file

    def head(self, count: int) -> bytes:
        if not isinstance(self.source, str):
            return self.source[self.start : self.start + min(count, len(self))]
        with io.FileIO(self.source) as file:
            file.seek(self.start)
            return file.read(min(count, len(self)))

    def is_tag(self) -> bool:
        """Whether it starts as the tags do that editors append to a file."""
        return self.head(8).lstrip(b"\0").startswith(_TAGS)

    def holds_more_than(self, count: int) -> bool:
        """Whether it has more than `count` bytes of content. Padding has next to none."""
        return len(self) > count and len(zlib.compress(self.head(4 * count + 2**18))) > count


class _Window(io.RawIOBase):
    def __init__(self, content: Content, start: int, size: int, own_file: IO[bytes] | None = None) -> None:
        self._content, self._start, self._size, self._position, self._own_file = content, start, size, 0, own_file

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
        view, first = memoryview(buffer), self._start + self._position
        piece = self._content[first : first + min(len(view), self._size - self._position)]
        view[: len(piece)], self._position = piece, self._position + len(piece)
        return len(piece)

    def close(self) -> None:
        if self._own_file:
            self._own_file.close()
        super().close()
