"""Audio as the model takes it: mono float32 at its rate."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby
from operator import itemgetter
from typing import Any, Protocol

import numpy as np
import soxr
from numpy.typing import NDArray

from ...errors import UsageError
from .blocks import BLOCK, Block, Frames, Repairs
from .decoders import AudioError, check_format

Waveform = NDArray[np.float32]

# Beyond this, the shorter axis of an array is more likely a batch.
_MAX_ARRAY_CHANNELS = 16
# Audio that is normalised to a variance of 1 stays below this.
_LOUDEST_FLOAT = 200
# Unrelated channels keep all their power when they are added up, and opposite ones lose it.
_CANCELLED_SHARE, _AUDIBLE_POWER, _FEWEST_SAMPLES = 0.05, 1e-8, 256
# A channel has a voice of its own if it is above -45 dB, and 20 dB above the others, for a second in all.
_VOICE_POWER, _DOMINANCE, _FEWEST_TENTHS = 3e-5, 100, 10


class Alone(Counter[int]):
    """For each channel, the tenths of a second in which only it has sound."""

    def count(self, frames: Frames, rate: int) -> None:
        if not self.shows_separate_voices:
            tenths = frames[: len(frames) // (size := rate // 10) * size].reshape(-1, size, frames.shape[1])
            powers = np.stack([np.einsum("ti,ti->t", each, each) for each in tenths.transpose(2, 0, 1)], 1) / size
            second, first = np.sort(powers, 1).T[-2:]
            self.update(powers.argmax(1)[(first > _VOICE_POWER) & (first > _DOMINANCE * second)].tolist())

    @property
    def shows_separate_voices(self) -> bool:
        return sum(tenths >= _FEWEST_TENTHS for tenths in self.values()) > 1


class Clip(Protocol):
    """Audio whose length is known before it is decoded."""

    @property
    def id(self) -> str: ...

    @property
    def duration(self) -> float: ...

    @property
    def repairs(self) -> Repairs:
        """What reading it has shown to be wrong so far, in whole sentences."""

    def blocks(self, sampling_rate: int) -> Iterator[Waveform]:
        """The audio piece by piece, at most `sample_count` samples in all."""


def name_of(clip: Clip) -> str:
    """Its file, where it has one."""
    return str(getattr(clip, "audio", clip.id))


def sample_count(clip: Clip, sampling_rate: int) -> int:
    """The samples that `clip` decodes to, or one more. A damaged file has fewer."""
    return math.ceil(clip.duration * sampling_rate - 1e-4)


def load(clip: Clip, sampling_rate: int) -> Waveform:
    return np.concatenate([np.zeros(0, np.float32), *clip.blocks(sampling_rate)])


def convert(
    blocks: Iterable[Block], target_rate: int, channel: int | None, name: str, repairs: Repairs, alone: Alone
) -> Iterator[Waveform]:
    """One channel of `blocks`, or by default their mean, resampled. For the mean, `alone` is kept up to date."""
    for rate, run in groupby(blocks, itemgetter(1)):
        check_format(rate, 1, name)
        resampler = None if rate == target_rate else soxr.ResampleStream(rate, target_rate, 1)
        for frames, _ in run:
            check_channel(channel, frames.shape[1], name)
            if not np.isfinite(frames if channel is None else frames[:, channel]).all():
                raise AudioError(f"{name} holds NaN or infinite samples. Export the audio again, or leave it out.")
            if channel is None and frames.shape[1] > 1:
                alone.count(frames, rate)
            mono = _mixed(frames, repairs) if channel is None and frames.shape[1] > 1 else frames[:, channel or 0]
            yield mono if resampler is None else resampler.resample_chunk(np.ascontiguousarray(mono))
        if resampler is not None:
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _mixed(frames: Frames, repairs: Repairs) -> Waveform:
    """The mean of the channels, or where they cancel each other the first that is loud."""
    mean, problem = reduce(np.add, frames.T) / np.float32(frames.shape[1]), "with channels that cancel"
    if len(frames) < _FEWEST_SAMPLES and problem not in repairs:
        return mean
    powers, together = (
        np.array([np.einsum("i,i", each, each) for each in frames.T]),
        np.einsum("i,i", mean, mean) * frames.shape[1] ** 2,
    )
    if powers.sum() <= _AUDIBLE_POWER * len(frames) or together >= _CANCELLED_SHARE * powers.sum():
        return mean
    loud = int(np.argmax(powers >= powers.max() / 2))
    repairs.setdefault(problem, f"has channels that cancel each other when mixed. Channel {loud} is used there.")
    return frames[:, loud]


def in_sentences(repairs: Repairs, name: str) -> Repairs:
    return {problem: f"{name} {detail}" for problem, detail in repairs.items()}


def check_channel(channel: int | None, channels: int, name: str) -> None:
    if channel is not None and not 0 <= channel < channels:
        raise AudioError(f"{name} has no channel {channel}. Choose one from 0 to {channels - 1}.")


@dataclass(frozen=True)
class ArrayClip:
    """Audio that is already in memory."""

    id: str
    frames: Frames
    sampling_rate: int
    channel: int | None = None
    _repairs: Repairs = field(default_factory=dict)
    _alone: Alone = field(default_factory=Alone, init=False)

    @classmethod
    def from_array(cls, id: str, array: Any, sampling_rate: int, channel: int | None = None) -> "ArrayClip":
        """Accepts float or integer PCM, as `[samples]` or with channels on the shorter of two axes."""
        if hasattr(array, "detach"):
            array = array.detach().cpu()
            array = array.float() if array.is_floating_point() else array
        try:
            array = np.asarray(array)
        except ValueError as error:
            raise UsageError(f"{id} has rows of different lengths. Pass several clips as a list of arrays.") from error
        if array.dtype.kind not in "fiu" or array.ndim not in (1, 2):
            raise UsageError(
                f"{id} is not audio: it has dtype {array.dtype} and shape {array.shape}. "
                "Pass a path, a file or its bytes, an array of samples, or a list of those."
            )
        if array.ndim == 1:
            array = array[:, None]
        elif 0 < array.shape[0] < array.shape[1]:
            array = array.T
        if not 0 < array.shape[1] <= _MAX_ARRAY_CHANNELS:
            raise UsageError(f"{id} would have {array.shape[1]} channels. Pass several clips as a list of arrays.")
        check_format(sampling_rate, array.shape[1], id)
        frames = array.astype(np.float32, copy=False)
        repairs: Repairs = {}
        peak = max(float(frames.max()), -float(frames.min())) if frames.size else 0.0
        if array.dtype.kind != "f":
            # Python's integers, and what numpy makes of them, do not say how wide the samples were.
            is_widened = array.itemsize > 2 and array.dtype.kind == "i" and peak <= 2**15
            half_range = 2.0 ** (15 if is_widened else 8 * min(array.itemsize, 4) - 1)
            frames = frames / half_range - (array.dtype.kind == "u")
        elif 2 < peak < 2**16 and (peak > _LOUDEST_FLOAT or not (frames % 1).any()):
            frames = frames / 2**15
            repairs["too loud"] = f"has samples up to {peak:g}, not 1. They are taken for 16-bit values."
        return cls(id, frames, sampling_rate, channel, repairs)

    @property
    def duration(self) -> float:
        return len(self.frames) / self.sampling_rate

    @property
    def repairs(self) -> Repairs:
        return in_sentences(self._repairs, self.id)

    @property
    def has_separate_voices(self) -> bool:
        return self._alone.shows_separate_voices

    def blocks(self, sampling_rate: int) -> Iterator[Waveform]:
        firsts = range(0, len(self.frames), BLOCK)
        pieces = (Block(self.frames[first : first + BLOCK], self.sampling_rate) for first in firsts)
        return convert(pieces, sampling_rate, self.channel, self.id, self._repairs, self._alone)


@dataclass(frozen=True)
class UnusableClip:
    """Keeps the place of something that is no audio, so that it fails in its turn."""

    id: str
    problem: str
    duration: float = 0.0
    repairs: Repairs = field(default_factory=dict)

    def blocks(self, sampling_rate: int) -> Iterator[Waveform]:
        yield np.zeros(0, np.float32)
        raise AudioError(self.problem)
