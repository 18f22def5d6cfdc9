"""Opening encoded audio by its content, to get what a player would play at the times that it would show."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, Protocol

from ...errors import UsageError
from ...stores import checked, is_url
from ...workers.patience import allow_reading
from .blocks import DAMAGED, Block, Repairs, UnreadAudioError, silence
from .readers import FAULTS, readers_of
from .tails import Content, Tail

MIN_RATE, MAX_RATE, MAX_CHANNELS = 1000, 768_000, 64
_LARGE_FILE = 1 << 21
_CLOCK_TICK_NS = 20_000_000


class AudioError(UsageError):
    """One clip cannot be used. Others may be fine."""


class Decoder(Protocol):
    channels: int
    seconds: float
    """Decoding gives no more than this, and less only where it adds a repair."""
    repairs: Repairs
    """What is known to be wrong. `blocks` adds what it meets."""

    def blocks(self, start: float) -> Iterator[Block]:
        """The audio from the second `start` on, in blocks of bounded size."""


@contextmanager
def open_audio(source: str | Content, name: str) -> Iterator[Decoder]:
    """A decoder for a path or for a file's bytes. Every fault, now or while decoding, is an AudioError."""
    if isinstance(source, str) and not os.path.isfile(source):
        if is_url(source):
            raise AudioError(
                f"{checked(name)} is a URL, which is not read here. Download it first, or to train add --streaming."
            )
        raise AudioError(f"The audio file {name} does not exist. Correct the path, or leave the clip out.")
    try:
        readers = _readers_of(source)
        for reader in readers:
            check_format(reader.rate, reader.channels, name)
        yield _Recording(readers)
    except UnreadAudioError as error:
        raise AudioError(
            f"Cannot decode all of {name}: {error}. Give each by itself, or join them with ffmpeg."
        ) from None
    except FAULTS as error:
        reason = str(getattr(error, "error_string", None) or getattr(error, "strerror", None) or error).rstrip(". ")
        raise AudioError(f"Cannot decode {name} ({reason}). Convert it to WAV or FLAC, or leave it out.") from error


def is_audio(path: str) -> bool:
    """Whether a file whose name does not say so holds audio."""
    with suppress(AudioError), open_audio(path, path) as decoder:
        return next(decoder.blocks(0), None) is not None and DAMAGED not in decoder.repairs
    return False


def check_format(rate: float, channels: int, name: str) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise AudioError(f"{name} has the sampling rate {rate}. Give audio of {MIN_RATE} to {MAX_RATE} Hz.")
    if not 1 <= channels <= MAX_CHANNELS:
        raise AudioError(f"{name} has {channels} channels. Give audio with 1 to {MAX_CHANNELS}.")


class _Recording:
    """A file, or MP3 files that were joined, one after the other."""

    def __init__(self, readers: tuple[Any, ...]) -> None:
        self._readers = readers
        self.channels, self.seconds = self._readers[0].channels, sum(reader.seconds for reader in self._readers)
        self.repairs = {problem: detail for reader in self._readers for problem, detail in reader.repairs.items()}
        if len(readers) > 1:
            self.repairs["joined from several files"] = f"is {len(readers)} files joined. They are read in turn."

    def blocks(self, start: float) -> Iterator[Block]:
        for reader in self._readers[:-1]:
            if (left := reader.seconds - start) > 0:
                for frames, rate in reader.blocks(start, self.repairs):
                    yield Block(kept := frames[: max(round(left * rate), 0)], rate)
                    left -= len(kept) / rate
                yield from silence(left, reader.rate, reader.channels)
            start = max(start - reader.seconds, 0)
        yield from self._readers[-1].blocks(start, self.repairs)


def _readers_of(source: str | Content) -> tuple[Any, ...]:
    """Examining a file may read all of it, so the segments of a long one share the result."""
    if not isinstance(source, str):
        allow_reading(len(source))
        return _examine(source, len(source))
    allow_reading((status := os.stat(source)).st_size)
    if 0 <= time.time_ns() - status.st_ctime_ns < _CLOCK_TICK_NS:  # It could change again, and keep its times.
        return _examine(source, status.st_size)
    remembered = _of_large_files if status.st_size > _LARGE_FILE else _of_small_files
    return remembered(os.path.abspath(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _examine(source: str | Content, size: int, *version: int) -> tuple[Any, ...]:
    if not size:
        raise OSError("the file is empty")
    return tuple(readers_of(Tail(source, 0, size)))


_of_small_files, _of_large_files = lru_cache(128)(_examine), lru_cache(16_384)(_examine)
