"""Opening encoded audio by its content: with libsndfile, and what that cannot read with PyAV."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import IO, Any, Protocol

import numpy as np
import soundfile
from numpy.typing import NDArray

from ...errors import UsageError

Frames = NDArray[np.float32]
"""`[samples, channels]`"""

MIN_RATE, MAX_RATE, MAX_CHANNELS = 1000, 768_000, 64
_BLOCK, _UNKNOWN_LENGTH = 1 << 16, 2**62
_FAULTS = (OSError, soundfile.SoundFileError)
# FFmpeg also opens playlists, which name other files and URLs. These hold their own audio.
_CONTAINERS = "mov,matroska,avi,asf,flv,mpeg,mpegts,aac,ac3,eac3,amr,ape,wv,mp3,ogg,wav,flac,caf,aiff"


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
        with ExitStack() as stack:
            decoder = _decoder_for(source, stack)
            check_format(decoder.rate, decoder.channels, name)
            yield decoder
    except _FAULTS as error:
        reason = str(getattr(error, "error_string", None) or getattr(error, "strerror", None) or error).rstrip(". ")
        raise AudioError(f"Cannot decode {name} ({reason}). Convert it to WAV or FLAC, or leave it out.") from error


def is_audio(path: str) -> bool:
    """Whether a file whose name does not say so holds audio."""
    with suppress(*_FAULTS), ExitStack() as stack:
        return next(_decoder_for(path, stack).blocks(0), None) is not None
    return False


def check_format(rate: float, channels: int, name: str) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise AudioError(f"{name} has the sampling rate {rate}. Give audio of {MIN_RATE} to {MAX_RATE} Hz.")
    if not 1 <= channels <= MAX_CHANNELS:
        raise AudioError(f"{name} has {channels} channels. Give audio with 1 to {MAX_CHANNELS}.")


def _decoder_for(source: str | bytes, stack: ExitStack) -> Decoder:
    if not (len(source) if isinstance(source, bytes) else os.path.getsize(source)):
        raise OSError("the file is empty")
    with suppress(soundfile.SoundFileError):
        file = _unnamed(source, stack)
        sound = stack.enter_context(_ForwardFile(file if isinstance(source, bytes) else file.fileno(), closefd=False))
        frames = sound.frames
        # Without a length tag, libsndfile guesses an MP3's length from its first frame, and stops reading there.
        if sound.format == "MP3":
            with suppress(OSError), _container(source) as container:
                if not container.start_time:  # A tag also gives the encoder's delay.
                    frames = round(_seconds_of(container) * sound.samplerate)
        if frames <= sound.frames + sound.samplerate // 10 and frames < _UNKNOWN_LENGTH:
            return _SoundFile(sound, min(frames, sound.frames))
    with _container(source) as container:
        seconds = _seconds_of(container)
    return _PyAV(stack.enter_context(_container(source)), seconds)  # Seeking back would lose the codec's delay.


def _unnamed(source: str | bytes, stack: ExitStack) -> IO[bytes]:
    """Or the libraries would go by the name's ending."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    return io.FileIO(stack.enter_context(io.FileIO(source)).fileno(), closefd=False)


@contextmanager
def _container(source: str | bytes) -> Iterator[Any]:
    import av  # Late, as FFmpeg's libraries take memory that most runs do not need.

    options = {"format_whitelist": _CONTAINERS}
    try:
        with ExitStack() as stack:
            file = stack.enter_context(av.open(_unnamed(source, stack), "r", options=options, metadata_errors="ignore"))
            if not file.streams.audio or file.streams.audio[0].codec_context is None:
                raise OSError("it has no audio track")
            yield file
    except av.FFmpegError as error:
        raise OSError(error.strerror) from error


class _ForwardFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        return False  # Or soundfile seeks after every read, which garbles MP3.


class _SoundFile:
    def __init__(self, sound: Any, frames: int) -> None:
        self._sound, self.rate, self.channels = sound, sound.samplerate, sound.channels
        self.seconds = frames / self.rate

    def blocks(self, first: int) -> Iterator[Frames]:
        if first:
            early = min(first, self.rate // 4)  # After a seek, Vorbis needs a moment to settle.
            self._sound.seek(first - early)
            self._sound.read(early, dtype="float32")
        while len(block := self._sound.read(_BLOCK, dtype="float32", always_2d=True)):
            yield block


def _seconds_of(container: Any) -> float:
    stream, kind = container.streams.audio[0], container.format.name
    if kind.startswith("mov") and stream.duration:
        return float(stream.duration * stream.time_base)
    if kind.startswith("matroska") and container.duration and len(container.streams) == 1:
        return container.duration / 1e6  # Microseconds.
    # Others guess it, give the video's, or as a browser's recorder does give none.
    ends = (packet.pts + (packet.duration or 0) for packet in container.demux(stream) if packet.pts is not None)
    origin = stream.start_time or 0
    return float((max(ends, default=origin) - origin) * stream.time_base)


class _PyAV:
    def __init__(self, container: Any, seconds: float) -> None:
        self._container, self._stream = container, container.streams.audio[0]
        self.rate, self.channels, self.seconds = self._stream.rate, self._stream.layout.nb_channels, seconds
        self._origin = self._stream.start_time or 0

    def blocks(self, first: int) -> Iterator[Frames]:
        stream, position = self._stream, None if first > self.rate else 0
        if position is None:  # A second early, for the codec to settle.
            self._container.seek(self._origin + int((first / self.rate - 1) / stream.time_base), stream=stream)
        # Packed samples: PyAV mishandles planar frames of eight channels or more.
        converter = import_module("av").AudioResampler(format="flt", layout=stream.layout, rate=self.rate)
        for frame in self._container.decode(stream):
            if position is None:
                position = round((frame.pts - self._origin) * stream.time_base * self.rate)
            try:
                converted = converter.resample(frame)
            except ValueError as error:
                raise OSError("its format changes midway") from error
            for part in converted:
                block: Any = part.to_ndarray().reshape(-1, self.channels)
                if position + len(block) > first:
                    yield block[max(first - position, 0) :]
                position += len(block)
