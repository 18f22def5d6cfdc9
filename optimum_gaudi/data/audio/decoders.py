"""Opening encoded audio by its content: with libsndfile, and what that cannot read with PyAV."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Protocol

import numpy as np
import soundfile
from numpy.typing import NDArray

from ...errors import UsageError, import_extra
from .mp3 import count_samples

Frames = NDArray[np.float32]
"""`[samples, channels]`"""

MIN_RATE, MAX_RATE, MAX_CHANNELS = 1000, 768_000, 64
_BLOCK = 1 << 16
# FFmpeg also opens playlists, which name other files and URLs. These hold their own audio.
_CONTAINERS = "mov,matroska,avi,asf,flv,mpeg,mpegts,aac,ac3,eac3,amr,ape,wv,mp3,ogg,wav,flac,caf,aiff"
_CONTAINER_SIGNS = (b"\x1aE\xdf\xa3", b"RIFF", b"0&\xb2u", b"FLV", b"\0\0\1\xba", b"#!AMR", b"MAC ", b"wvpk", b"\x0bw")


class AudioError(UsageError):
    """One clip cannot be used. Others may be fine."""


class Decoder(Protocol):
    rate: int
    channels: int
    seconds: float
    """As the header has it."""

    def blocks(self, first: int) -> Iterator[Frames]:
        """The audio from sample `first` on, in blocks of bounded size."""


@contextmanager
def open_audio(source: str | bytes, name: str) -> Iterator[Decoder]:
    """A decoder for a path or for a file's bytes. Every fault, now or while decoding, is an AudioError."""
    if isinstance(source, str) and not os.path.isfile(source):
        raise AudioError(f"The audio file {name} does not exist. Correct the path, or leave the clip out.")
    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file,
            _decoder_for(file, name) as decoder,
        ):
            check_format(decoder.rate, decoder.channels, name)
            yield decoder
    except (OSError, soundfile.SoundFileError) as error:
        raise _undecodable(name, getattr(error, "error_string", None) or getattr(error, "strerror", error)) from error


def is_audio(path: str) -> bool:
    """Whether the file's first bytes say so."""
    try:
        with open(path, "rb") as file:
            head = file.read(12)
    except OSError:
        return False
    if head.startswith(b"RIFF"):
        return head[8:] in (b"WAVE", b"AVI ")
    if head[4:8] == b"ftyp":
        return head[8:] not in (b"heic", b"heix", b"mif1", b"avif")
    signs = (
        b"fLaC",
        b"OggS",
        b"ID3",
        b"FORM",
        b".snd",
        b"caff",
        b"NIST_1A",
        b"RF64",
        b"riff",
        b"\xff\xfb",
        b"\xff\xf3",
    )
    return head.startswith(signs + _CONTAINER_SIGNS)


def check_format(rate: float, channels: int, name: str) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise AudioError(f"{name} has the sampling rate {rate}. Give audio of {MIN_RATE} to {MAX_RATE} Hz.")
    if not 1 <= channels <= MAX_CHANNELS:
        raise AudioError(f"{name} has {channels} channels. Give audio with 1 to {MAX_CHANNELS}.")


@contextmanager
def _decoder_for(file: IO[bytes], name: str) -> Iterator[Decoder]:
    head = file.read(12)
    if not head:
        raise _undecodable(name, "the file is empty")
    file.seek(0)
    try:
        # By descriptor, or soundfile would go by the name's ending.
        sound = _ForwardFile(file if isinstance(file, io.BytesIO) else _rewound(file), closefd=False)
    except soundfile.SoundFileError:
        needs_pyav = head[4:8] == b"ftyp" or head.startswith((*_CONTAINER_SIGNS, b"OggS", b"G", b"\xff", b"ID3"))
        if not needs_pyav:
            raise
    else:
        with sound:
            decoder = _SoundFile(sound, file)
            if not decoder.would_stop_early:
                yield decoder
                return
    try:
        av = import_extra("av", "video", f"Decoding {name}")
    except UsageError as error:
        raise AudioError(str(error)) from error
    raw: Any = file if isinstance(file, io.BytesIO) else io.FileIO(file.fileno(), closefd=False)

    def reopened() -> Any:
        raw.seek(0)
        container = av.open(raw, mode="r", options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore")
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            container.close()
            raise _undecodable(name, "it has no audio track")
        return container

    try:
        with reopened() as container:
            seconds = _seconds_of(av, container)
        with reopened() as container:  # Seeking back instead would lose the codec's start-up delay.
            yield _PyAV(av, container, seconds)
    except av.FFmpegError as error:
        raise _undecodable(name, error.strerror) from error


def _rewound(file: IO[bytes]) -> int:
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return file.fileno()


def _undecodable(name: str, reason: object) -> AudioError:
    return AudioError(f"Cannot decode {name} ({str(reason).rstrip('. ')}). Convert it to WAV or FLAC, or leave it out.")


class _ForwardFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        return False  # Or soundfile seeks after every read, which garbles MP3.


class _SoundFile:
    def __init__(self, sound: Any, file: IO[bytes]) -> None:
        self._sound, self.rate, self.channels = sound, sound.samplerate, sound.channels
        # Without a length tag, an MP3's length is guessed from its first frame, and reading stops there.
        frames = (count_samples(file) if sound.format == "MP3" else None) or sound.frames
        self.would_stop_early = frames > sound.frames + self.rate // 10 or frames >= 2**62
        self.seconds = min(frames, sound.frames) / self.rate

    def blocks(self, first: int) -> Iterator[Frames]:
        if first:
            early = min(first, self.rate // 4)  # After a seek, Vorbis needs a moment to settle.
            self._sound.seek(first - early)
            self._sound.read(early, dtype="float32")
        while len(block := self._sound.read(_BLOCK, dtype="float32", always_2d=True)):
            yield block


def _seconds_of(av: Any, container: Any) -> float:
    stream, kind = container.streams.audio[0], container.format.name
    if kind.startswith("mov") and stream.duration:
        return float(stream.duration * stream.time_base)
    if kind.startswith("matroska") and container.duration and len(container.streams) == 1:
        return container.duration / av.time_base
    # Others guess it, give the video's, or as a browser's recorder does give none.
    ends = (packet.pts + (packet.duration or 0) for packet in container.demux(stream) if packet.pts is not None)
    origin = stream.start_time or 0
    return float((max(ends, default=origin) - origin) * stream.time_base)


class _PyAV:
    def __init__(self, av: Any, container: Any, seconds: float) -> None:
        self._av, self._container, self._stream = av, container, container.streams.audio[0]
        self.rate, self.channels, self.seconds = self._stream.rate, self._stream.layout.nb_channels, seconds
        self._origin = self._stream.start_time or 0

    def blocks(self, first: int) -> Iterator[Frames]:
        stream, position = self._stream, None if first > self.rate else 0
        if position is None:  # A second early, for the codec to settle.
            self._container.seek(self._origin + int((first / self.rate - 1) / stream.time_base), stream=stream)
        # Packed samples: PyAV mishandles planar frames of eight channels or more.
        converter = self._av.AudioResampler(format="flt", layout=stream.layout, rate=self.rate)
        for frame in self._container.decode(stream):
            if position is None:
                position = round((frame.pts - self._origin) * stream.time_base * self.rate)
            try:
                converted = converter.resample(frame)
            except ValueError as error:
                raise OSError("its format changes midway") from error
            for part in converted:
                block = part.to_ndarray().reshape(-1, self.channels)
                if position + len(block) > first:
                    yield block[max(first - position, 0) :]
                position += len(block)
