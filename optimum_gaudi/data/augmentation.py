"""Changing a training clip's speed, room and background."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soxr
from numpy.typing import NDArray

from ..errors import UsageError
from ..log import logger
from .audio.decoders import AudioError
from .audio.waveforms import Waveform, load
from .corpora.layouts.tree import Tree
from .corpora.screening import unfit, unreadable, without
from .utterance import Utterance

SHARE = 0.5
"""Of the clips that get a room, and independently of those that get noise. The rest keep clean speech familiar."""
_LONGEST_ROOM_SECONDS = 10


@dataclass(frozen=True)
class Augmentation:
    speeds: Sequence[float]
    suits: NDArray[np.bool_]
    """`[clips, speeds]`: whether the clip's label still fits. A clip that none suits keeps its own speed."""
    noises: Sequence[Utterance]
    snr: Sequence[float]
    """The lowest and the highest, in dB."""
    rooms: Sequence[Utterance]

    def report(self) -> None:
        logger.info(
            "Augmenting with %d speeds, %d noises and %d rooms.", *map(len, (self.speeds, self.noises, self.rooms))
        )
        if spared := int((~self.suits.all(1)).sum()):
            logger.info("%d clips are spared the speeds at which their labels would not fit.", spared)

    def longest(self, lengths: Sequence[int]) -> list[int]:
        """What clips of so many samples can become."""
        slowest = np.where(self.suits, self.speeds, math.inf).min(1, initial=math.inf)
        return np.ceil(np.asarray(lengths) / np.where(np.isinf(slowest), 1, slowest)).astype(np.int64).tolist()

    def __call__(self, waveform: Waveform, rate: int, clip: int, draw: float) -> tuple[Waveform, list[str]]:
        """The result depends only on the clip's index and the sampler's `draw`. With it, what went wrong."""
        random, problems = np.random.default_rng([clip, int(draw * 2**53)]), []
        if len(speeds := np.compress(self.suits[clip], self.speeds)) and (speed := random.choice(speeds)) != 1:
            length = math.ceil(len(waveform) / speed)
            waveform = soxr.resample(waveform, rate * speed, rate)[:length]
            waveform = np.pad(waveform, (0, length - len(waveform)))
        for recordings, apply in ((self.rooms, _in_room), (self.noises, self._with_noise)):
            if recordings and random.random() < SHARE and len(waveform):
                try:
                    waveform = apply(waveform, recordings[int(random.integers(len(recordings)))], rate, random)
                except AudioError as error:
                    problems.append(f"{error} It augments nothing.")
        return waveform, problems

    def _with_noise(self, waveform: Waveform, noise: Utterance, rate: int, random: np.random.Generator) -> Waveform:
        """A short one is repeated."""
        seconds = min(len(waveform) / rate, noise.duration)
        samples = load(noise.segment(random.random() * (noise.duration - seconds), seconds), rate)
        samples, ratio = np.resize(samples, len(waveform)), 10 ** (random.uniform(self.snr[0], self.snr[1]) / 20)
        return waveform + _as_loud_as(waveform, samples) / np.float32(ratio)


def _in_room(waveform: Waveform, room: Utterance, rate: int, _: object) -> Waveform:
    """Neither later, longer nor louder than it was, so that its times and its shape hold."""
    response = load(room.segment(0, min(room.duration, _LONGEST_ROOM_SECONDS)), rate)
    if not response.any():
        raise AudioError(f"{room.audio} is silent.")
    delay, size = int(np.abs(response).argmax()), 1 << (len(waveform) + len(response)).bit_length()
    heard = np.fft.irfft(np.fft.rfft(waveform, size) * np.fft.rfft(response, size))
    return _as_loud_as(waveform, heard[delay : delay + len(waveform)])


def _as_loud_as(model: Waveform, samples: NDArray[Any]) -> Waveform:
    wanted, own = (math.sqrt(np.square(each, dtype=np.float64).mean()) for each in (model, samples))
    return (samples * (wanted / own if own else 0.0)).astype(np.float32)


def recordings_in(folder: str | None, flag: str, channel: int | None = None) -> list[Utterance]:
    """All audio under `folder`, whatever lists lie beside it."""
    if folder is None:
        return []
    folders = Tree(Path(folder).expanduser()).walk()
    found = [Utterance(name, str(each.path / name), channel=channel) for each in folders for name in each.audio()]
    bad = unreadable(found)
    bad += unfit(without(found, bad), None)
    if not (good := without(found, bad)):
        raise UsageError(f"{flag} {folder} is not a folder with audio that can be read. Name one that is.")
    if bad:
        logger.warning("%d files of %s are not used, such as %s: %s", len(bad), flag, bad[0].clip.id, bad[0].detail)
    return good
