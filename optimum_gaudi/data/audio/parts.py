"""Stretches of a file's bytes, and where in them one recording ends and the next begins."""

import io
import os
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Frames = NDArray[np.float32]
"""`[samples, channels]`"""
Repairs = dict[str, str]
"""What was wrong with a file, worded to follow "3 clips", and a sentence on it that follows the file's name."""

TRUNCATED, DAMAGED, UNDERSTATED = "truncated", "damaged", "longer than their header says"
BLOCK = 1 << 16
_CHUNK, _LONGEST_SIGNATURE = 1 << 18, 64
_ID3 = re.compile(rb"ID3[\x02-\x04]\x00.[\x00-\x7f]{4}", re.DOTALL)
_MPEG_FRAME = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]")
# How a file of each kind starts. Each is too long to occur in coded audio by chance.
_SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE",
        rb"RF64....WAVE",
        rb"riff\x2e\x91\xcf\x11\xa5\xd6",
        rb"FORM....AIF[FC]",
        rb"\.snd\x00\x00\x00.....\x00\x00\x00",
        rb"caff\x00\x01\x00\x00desc",
        rb"NIST_1A\n",
        rb"fLaC[\x00\x80]\x00\x00\x22",
        rb"\x1a\x45\xdf\xa3.{1,40}?\x42\x82.{1,8}?(?:webm|matroska)",
    )
]
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Block(NamedTuple):
    frames: Frames
    rate: int


def silence(seconds: float, rate: int, channels: int) -> Iterator[Block]:
    for left in range(round(seconds * rate), 0, -BLOCK):
        yield Block(np.zeros((min(left, BLOCK), channels), np.float32), rate)


@dataclass(frozen=True, slots=True)
class Stretch:
    """Bytes `start` to `end` of a file, or of its content."""

    source: str | bytes
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start

    def cut(self, first: int, end: int | None = None) -> "Stretch":
        return replace(self, start=self.start + first, end=self.end if end is None else self.start + end)

    def open(self) -> IO[bytes]:
        """As a file of its own. It has no name, or the libraries would go by that."""
        if isinstance(self.source, bytes):
            return _Window(io.BytesIO(self.source), self.start, len(self))  # type: ignore[return-value]
        file = io.FileIO(os.open(self.source, os.O_RDONLY | getattr(os, "O_BINARY", 0)))
        return file if os.fstat(file.fileno()).st_size == len(self) else _Window(file, self.start, len(self))  # type: ignore[return-value]

    def read(self, first: int, count: int) -> bytes:
        with self.open() as file:
            file.seek(first)
            return file.read(count)

    def find(self, pattern: re.Pattern[bytes], first: int = 0) -> Iterator[int]:
        for position in range(first, len(self), _CHUNK):
            matches = pattern.finditer(self.read(position, _CHUNK + _LONGEST_SIGNATURE))
            yield from (position + match.start() for match in matches if match.start() < _CHUNK)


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


def split_into_parts(whole: Stretch) -> list[Stretch]:
    """One stretch for each file that was joined into `whole`. Decoders would stop at the end of the first."""
    first = after_tags(whole)
    head = whole.read(first, _LONGEST_SIGNATURE)
    if head.startswith(b"RIFF") and int.from_bytes(head[4:8], "little") + 8 == len(whole):
        return [whole]
    starts: list[int] = []
    if signature := next((each for each in _SIGNATURES if each.match(head)), None):
        starts = list(whole.find(signature, first + 1))
    elif head.startswith(b"OggS"):
        starts = _ogg_starts(whole)
    elif head[4:8] == b"ftyp":
        starts = _mp4_starts(whole)
    elif _MPEG_FRAME.match(head) and mp3_surplus(whole) != 0:
        starts = _mp3_starts(whole, first)
    return [whole.cut(start, end) for start, end in pairwise([0, *starts, len(whole)])]


def after_tags(part: Stretch, position: int = 0) -> int:
    while _ID3.match(head := part.read(position, 10)):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
        position += size + (20 if head[5] & 0x10 else 10)
    return position


def before_tags(part: Stretch) -> int:
    """Where ID3v1 and APE tags at the end begin."""
    end = len(part) - (128 if len(part) >= 128 and part.read(len(part) - 128, 3) == b"TAG" else 0)
    if end >= 32 and (footer := part.read(end - 32, 32)).startswith(b"APETAGEX"):
        end -= int.from_bytes(footer[12:16], "little") + (32 if footer[23] & 0x80 else 0)
    return max(end, 0)


def mp3_surplus(part: Stretch) -> int | None:
    """The bytes beyond those that an MP3's length tag states, negative if it is cut. None without such a tag."""
    first = after_tags(part)
    if not (tag := re.search(rb"(?:Xing|Info)\x00\x00\x00[\x03\x07\x0b\x0f]....(....)", part.read(first, 60), re.S)):
        return None
    stated = int.from_bytes(tag[1], "big")
    return 0 if stated == len(part) else before_tags(part) - first - stated  # Some encoders count the tags.


def wav_surplus(part: Stretch) -> float:
    """The seconds of audio that follow the stated end of a WAV file's data, as when its recorder died."""
    position, bytes_per_second, has_data = 12, 1, False
    with part.open() as file:
        while file.seek(position) + 8 <= len(part):
            name, size = struct.unpack("<4sI", file.read(8))
            if name == b"fmt ":
                bytes_per_second = int.from_bytes(file.read(12)[8:], "little") or 1
            if has_data and not (re.fullmatch(rb"\w[\w ]{3}", name) and position + 8 + size <= len(part) + 1):
                break
            position, has_data = position + 8 + size + size % 2, has_data or name == b"data"
    if not has_data or re.match(rb".?(ID3|TAG|APETAG|LIST|id3 )", part.read(position - 1, 9), re.DOTALL):
        return 0.0
    return max(len(part) - position, 0) / bytes_per_second


def ogg_fault(part: Stretch) -> str | None:
    """DAMAGED or TRUNCATED, by the pages' checksums and sizes."""
    position, end = 0, before_tags(part)
    with part.open() as file:
        while position < end:
            page = file.read(27)
            page += file.read(page[26]) if len(page) == 27 else b""
            size = sum(page[27:])
            if page[:4] != b"OggS"[: len(page)]:
                return DAMAGED
            if len(page) < 27 or position + len(page) + size > len(part):
                return TRUNCATED
            # Ogg's CRC is zlib's with the bits in the other order.
            checked = (page[:22] + bytes(4) + page[26:] + file.read(size)).translate(_BITS_REVERSED)
            if (zlib.crc32(checked, 2**32 - 1) ^ 2**32 - 1).to_bytes(4, "big") != page[22:26].translate(_BITS_REVERSED):
                return DAMAGED
            position += len(checked)
    return None


def _ogg_starts(whole: Stretch) -> list[int]:
    """The first pages of one file's tracks stand together."""
    pages = [0, *whole.find(re.compile(rb"OggS\x00\x02\x00{8}....\x00{4}", re.DOTALL), 1)]
    return [page for before, page in pairwise(pages) if page - before > 27 + 1 + whole.read(before + 27, 1)[0]]


def _mp4_starts(whole: Stretch) -> list[int]:
    position, starts = 0, []
    while len(box := whole.read(position, 16)) == 16:
        starts += [position] if position and box[4:8] == b"ftyp" else []
        size = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4], "big")
        if size < 8 or not re.fullmatch(rb"[\w ]{4}", box[4:8]):  # The file before was cut, so its sizes lead astray.
            return [
                at - 4 for at in whole.find(re.compile(rb"ftyp[\w ]{4}\x00"), 8) if whole.read(at - 4, 2) == b"\0\0"
            ]
        position += size
    return starts


def _mp3_starts(whole: Stretch, first: int) -> list[int]:
    starts = []
    for start in whole.find(_ID3, first):
        if start > first and _MPEG_FRAME.match(whole.read(after := after_tags(whole, start), 2)):
            starts.append(start)
            first = after
    return starts
