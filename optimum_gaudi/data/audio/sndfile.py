"""Decoding with libsndfile, which is quicker than PyAV but believes the header and stops at the first fault."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import soundfile

from .parts import (
    BLOCK,
    DAMAGED,
    TRUNCATED,
    UNDERSTATED,
    Block,
    Repairs,
    Stretch,
    before_tags,
    mp3_surplus,
    ogg_fault,
    wav_surplus,
)

_UNKNOWN_LENGTH = 2**62
_SHORTER_THAN_STATED = re.compile(r"^\s*(?:data|SSND|Data Size|Riff size|riff)\s*: (\d+) \(should be (\d+)\)", re.M)
# What a program that writes to a pipe puts in place of a size.
_NO_SIZE = range(0x7F000000, 2**32)
_SLACK_SECONDS, _SHORTEST_FRAME_SECONDS = 0.1, 0.02
# libsndfile seeks in an MP3 by reading all frames up to there.
_NEAR_SECONDS = 60
_CUT = "is cut short: its header promises more audio than it holds."


def examine(part: Stretch, is_alone: bool) -> Any:
    """The reader for `part`: a `Sound` where the header proves right, else a `Track`."""
    head = part.read(0, 1024)
    if head[:4] + head[8:12] == b"RIFFWAVE" and wav_surplus(part) >= _SLACK_SECONDS:
        return _noting(_track(part, to_the_end=True), UNDERSTATED)
    if head.startswith(b"OggS") and (fault := ogg_fault(part)):
        return _noting(_track(part), fault)
    try:
        sound = Sound(part)
    except soundfile.SoundFileError:
        is_cut = head.startswith(b"RIFF") and int.from_bytes(head[4:8], "little") in range(len(part), _NO_SIZE.start)
        return _noting(_track(part, trusting=is_alone), TRUNCATED if is_cut else None)
    if sound.format == "MP3":
        return _mp3(sound, part)
    if sound.frames >= _UNKNOWN_LENGTH or (sound.format == "FLAC" and not is_alone):
        track = _track(part)
        return _noting(track, TRUNCATED if track.seconds * sound.rate + 1 < sound.frames < _UNKNOWN_LENGTH else None)
    if sound.format == "FLAC" and _may_run_on(part, head, sound.frames) and sound.track.seconds > sound.seconds + 1e-3:
        return _noting(sound.track, UNDERSTATED)
    stated = re.search(rb"\nsample_count -i (\d+)", head) if sound.format == "NIST" else None
    return _noting(sound, TRUNCATED if stated and int(stated[1]) > sound.frames else None)


def _mp3(sound: "Sound", part: Stretch) -> Any:
    surplus = mp3_surplus(part)
    if surplus is not None and abs(surplus) < 4 and sound.frames < _UNKNOWN_LENGTH:
        return sound
    track = sound.track
    if surplus is None:  # libsndfile has guessed the length from the first frame.
        track.seconds = sound.seconds if 0 < track.seconds - sound.seconds <= _SLACK_SECONDS else track.seconds
        return track
    if abs(track.seconds - sound.seconds) <= 2 * _SLACK_SECONDS:
        track.seconds = min(track.seconds, sound.seconds)
        return _noting(track, TRUNCATED if track.seconds < sound.seconds else None)
    return _noting(track, UNDERSTATED if track.seconds > sound.seconds else TRUNCATED)


def _may_run_on(part: Stretch, head: bytes, frames: int) -> bool:
    """Whether a FLAC file holds what looks like the header of one more block than it states."""
    number = -(-frames // max(int.from_bytes(head[10:12], "big"), 16))
    coded = chr(min(number, 0x10FFFF)).encode(errors="surrogatepass")
    return next(part.find(re.compile(rb"\xff\xf8[\x10-\xff][\x00-\xae]" + re.escape(coded))), None) is not None


def _noting(reader: Any, problem: str | None) -> Any:
    sentences = {
        TRUNCATED: _CUT,
        DAMAGED: "is damaged. What cannot be read is skipped.",
        UNDERSTATED: f"is longer than its header says. All {reader.seconds:.2f} s are heard.",
    }
    if problem is not None:
        reader.repairs.setdefault(problem, sentences[problem])
    return reader


def _track(part: Stretch, **options: bool) -> Any:
    from .ffmpeg import Track  # Late, as FFmpeg's libraries take memory that most runs do not need.

    return Track(part, **options)


class _ForwardFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        return False  # Or soundfile seeks after every read, which garbles MP3.


class Sound:
    def __init__(self, part: Stretch) -> None:
        self._part = part
        self.repairs: Repairs = {}
        with self._open() as file:
            self.format, self.frames, self.rate, self.channels = (
                file.format,
                file.frames,
                file.samplerate,
                file.channels,
            )
            for stated, found in _SHORTER_THAN_STATED.findall(file.extra_info):
                if int(stated) > int(found) + 8 and int(stated) not in _NO_SIZE:
                    self.repairs[TRUNCATED] = _CUT
        self.seconds = self.frames / self.rate

    @cached_property
    def track(self) -> Any:
        return _track(self._part.cut(0, before_tags(self._part)) if self.format == "MP3" else self._part)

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
        with self._part.open() as file:
            direct = file.fileno() if isinstance(file, io.FileIO) else file  # Then reading calls no Python.
            with _ForwardFile(direct, closefd=False) as sound:
                yield sound
