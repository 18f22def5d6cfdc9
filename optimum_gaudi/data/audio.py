"""Decoding audio to mono float32 at the model's rate."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from ..errors import UsageError

Waveform = NDArray[np.float32]

AUDIO_SUFFIXES = frozenset({".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff", ".au", ".caf", ".sph", ".w64"})
_MAX_ARRAY_CHANNELS = 16


class Clip(Protocol):
    """Audio whose length is known before it is decoded."""

    @property
    def id(self) -> str: ...

    @property
    def duration(self) -> float: ...

    def load(self, sampling_rate: int) -> Waveform: ...


def sample_count(clip: Clip, sampling_rate: int) -> int:
    """An upper bound, at most one too high, on the samples that `clip.load` returns."""
    return math.ceil(round(clip.duration * sampling_rate, 4))


def read_duration(path: Path) -> float:
    """Seconds of audio, from the file's header."""
    with _opened(path) as file:
        return file.frames / file.samplerate


def read_audio(path: Path, sampling_rate: int) -> Waveform:
    with _opened(path) as file:
        return _to_mono(file.read(dtype="float32", always_2d=True), file.samplerate, sampling_rate, str(path))


def normalize(waveform: Waveform) -> Waveform:
    """Zero mean and unit variance over the clip's own samples, with the feature extractor's epsilon."""
    if waveform.size == 0:
        return waveform
    return (waveform - waveform.mean()) / np.sqrt(waveform.var() + np.float32(1e-7))


@dataclass(frozen=True)
class ArrayClip:
    """Audio that is already in memory."""

    id: str
    frames: Waveform
    """`[samples, channels]`"""
    sampling_rate: int

    @classmethod
    def from_array(cls, id: str, array: Any, sampling_rate: int) -> "ArrayClip":
        """Accepts float or integer PCM, as `[samples]` or with channels on the shorter of two axes."""
        if hasattr(array, "detach"):
            array = array.detach().cpu()
            array = array.float() if array.is_floating_point() else array
        array = np.asarray(array)
        if array.dtype.kind not in "fiu" or array.ndim not in (1, 2):
            raise UsageError(
                f"{id} is not audio: it has dtype {array.dtype} and shape {array.shape}. "
                "Pass a path, an array of samples, or a list of those."
            )
        if sampling_rate <= 0:
            raise UsageError(f"{id} has the sampling rate {sampling_rate}. Give the rate in Hz.")
        if array.ndim == 1:
            array = array[:, None]
        elif 0 < array.shape[0] < array.shape[1]:
            array = array.T
        if not 0 < array.shape[1] <= _MAX_ARRAY_CHANNELS:
            raise UsageError(f"{id} would have {array.shape[1]} channels. Pass several clips as a list of arrays.")
        frames = array.astype(np.float32)
        if array.dtype.kind != "f":
            half_range = 2.0 ** (8 * min(array.itemsize, 4) - 1)
            frames = frames / half_range - (array.dtype.kind == "u")
        return cls(id, frames, sampling_rate)

    @property
    def duration(self) -> float:
        return len(self.frames) / self.sampling_rate

    def load(self, sampling_rate: int) -> Waveform:
        return _to_mono(self.frames, self.sampling_rate, sampling_rate, self.id)


def _to_mono(frames: Waveform, source_rate: int, target_rate: int, name: str) -> Waveform:
    mono = frames[:, 0] if frames.shape[1] == 1 else frames.mean(axis=1)
    if not np.isfinite(mono).all():
        raise UsageError(f"{name} holds NaN or infinite samples. Export the audio again, or leave it out.")
    return mono if source_rate == target_rate else soxr.resample(mono, source_rate, target_rate)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise UsageError(f"The audio file {path} does not exist. Correct the path, or leave the clip out.")
    try:
        with soundfile.SoundFile(path) as file:
            yield file
    except (soundfile.SoundFileError, TypeError) as error:  # TypeError: headerless .raw
        reason = str(getattr(error, "error_string", error)).rstrip(". ")
        raise UsageError(
            f"Cannot decode {path} ({reason}). Convert it to WAV, FLAC, MP3 or Ogg, or leave it out."
        ) from error
