"""Decoding with libsndfile, which is quicker than PyAV but believes the header and stops at the first fault."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import soundfile

from .blocks import BLOCK, DAMAGED, Block, Repairs
from .tails import Tail

UNKNOWN_LENGTH = 2**62
# Lines of libsndfile's log.
_SIZE = re.compile(r"^\s*(?:RIFF|RIFX|FORM|Riff size|riff)\s*: (\d+)", re.M)
_SHORTER_THAN_STATED = re.compile(r"^\s*(?:data|SSND|Data Size|Riff size|riff)\s*: (\d+) \(should be (\d+)\)", re.M)
_ID3_SIZE = re.compile(r"^\s*ID3v2\.\d header length :\s*(\d+)", re.M)
# The first frame of an MP3, where its encoder has counted the frames and then the bytes.
_ENCODED_SIZE = re.compile(rb"\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.S)
# What a program that writes to a pipe puts in place of a size.
_NO_SIZE = range(0x7F000000, 2**32)
_SHORTEST_FRAME_SECONDS = 0.02
# libsndfile seeks in an MP3 by reading all frames up to there.
_NEAR_SECONDS = 60


def open_track(part: Tail, **options: bool) -> Any:
    from .ffmpeg import Track  # Late, as FFmpeg's libraries take memory that most runs do not need.

    return Track(part, **options)


class _ForwardFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        return False  # Or soundfile seeks after every read, which garbles MP3.


class Sound:
    def __init__(self, part: Tail) -> None:
        self._part = part
        self.repairs: Repairs = {}
        with self._open() as file:
            self.format, self.frames, log = file.format, file.frames, file.extra_info
            self.rate, self.channels = file.samplerate, file.channels
        self.seconds, sizes = self.frames / self.rate, [int(size) for size in _SIZE.findall(log)]
        self.stated_bytes = sizes[0] + 8 if sizes and sizes[0] not in _NO_SIZE else 0
        """Of the whole file, where its header says."""
        self._tag_bytes = sum(map(int, _ID3_SIZE.findall(log)))
        self.has_junk = "Junk after the last page" in log
        self.is_cut = (self.has_junk and "lacks an end-of-stream bit" in log) or any(
            int(stated) > int(found) + 8 and int(stated) not in _NO_SIZE
            for stated, found in _SHORTER_THAN_STATED.findall(log)
        )

    def is_as_encoded(self) -> bool:
        """Whether an MP3 has, to the byte, the size that its encoder noted. Then nothing was cut off or added."""
        found = _ENCODED_SIZE.match((frames := self._part.after(self._tag_bytes)).head(64))
        rest = frames.after(stated := int.from_bytes(found[1], "big")) if found else None
        return rest is not None and stated <= len(frames) and (not rest or (len(rest), rest.head(3)) == (128, b"TAG"))

    def bytes_read(self) -> int:
        """How far into the file libsndfile reads for its last sample."""
        with self._part.open() as file, _opened(file) as sound:
            if self.format == "MP3":  # After a seek, its decoder prints errors.
                for left in range(self.frames, 0, -BLOCK):
                    sound.read(min(left, BLOCK), dtype="float32")
                return file.tell()
            with suppress(soundfile.SoundFileError):
                sound.seek(max(self.frames - 1, 0))
                sound.read(1, dtype="float32")
                return file.tell()
        return len(self._part)

    @cached_property
    def track(self) -> Any:
        return open_track(self._part)

    def blocks(self, start: float, repairs: Repairs) -> Iterator[Block]:
        if self.format == "MP3" and start > _NEAR_SECONDS:
            yield from self.track.blocks(start, repairs)
            return
        position = round(start * self.rate)
        try:
            with self._open() as file:
                if position:
                    early = min(position, self.rate // 4)  # After a seek, Vorbis needs a moment to settle.
                    file.seek(position - early)
                    file.read(early, dtype="float32")
                while count := min(BLOCK, self.frames - position):
                    if not len(frames := file.read(count, dtype="float32", always_2d=True)):
                        break
                    yield Block(frames, self.rate)
                    position += len(frames)
        except soundfile.SoundFileError:
            yield from self.track.blocks(position / self.rate, repairs)
            return
        if position < self.frames - _SHORTEST_FRAME_SECONDS * self.rate:
            repairs[DAMAGED] = f"lacks {(self.frames - position) / self.rate:.2f} s that could not be decoded."

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self._part.open() as file, _opened(file) as sound:
            yield sound


def _opened(file: Any) -> Any:
    return _ForwardFile(file.fileno() if isinstance(file, io.FileIO) else file, closefd=False)
