"""The flags that augment a recipe's training clips."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..data.augmentation import Augmentation, recordings_in
from ..data.utterance import Utterance
from ..errors import UsageError
from ..training.setup.fields import option

_SNR = (0.0, 20.0)
_SLOWEST, _FASTEST, _MOST_SPEEDS, _LARGEST_SNR = 0.5, 2, 50, 100


@dataclass(kw_only=True)
class AugmentationArguments:
    speed_factors: list[float] | None = option(None, "Play each training clip at one of these speeds, as 0.9 1 1.1.")
    noise_dir: str | None = option(None, "Mix a recording from this folder into half of the training clips.")
    noise_snr: list[float] | None = option(None, "LOW HIGH: the clip's level above that noise in dB. Default: 0 20.")
    rir_dir: str | None = option(None, "Give half of the training clips a room response from this folder.")

    def check_augmentation(self) -> None:
        speeds, snr = _numbers(self.speed_factors), _numbers(self.noise_snr)
        if len(speeds) > _MOST_SPEEDS or not all(_SLOWEST <= speed <= _FASTEST for speed in speeds):
            raise UsageError(
                f"--speed_factors is {self.speed_factors}. Give up to {_MOST_SPEEDS} from {_SLOWEST} to {_FASTEST}."
            )
        if snr and not (len(snr) == 2 and -_LARGEST_SNR <= snr[0] <= snr[1] <= _LARGEST_SNR):
            raise UsageError(f"--noise_snr is {self.noise_snr}. Give the lowest and the highest in dB, as in 0 20.")
        if snr and self.noise_dir is None:
            raise UsageError("--noise_snr sets the level of --noise_dir. Add that, or drop it.")
        self.speed_factors, self.noise_snr = speeds or None, snr or None

    def augmentation(self, clips: int, suits: Callable[[float], Sequence[bool]]) -> Augmentation | None:
        """`suits` says of each clip whether it can be learnt at a speed."""
        (noises, rooms), speeds = self._recordings, self.speed_factors or []
        if not (speeds or noises or rooms):
            return None
        table = np.array([suits(speed) for speed in speeds], bool).reshape(len(speeds), clips).T
        return Augmentation(speeds, table, noises, self.noise_snr or _SNR, rooms)

    def augmentation_flags(self) -> dict[str, Any]:
        """As a checkpoint records them. The folders may move."""
        noises, rooms = (
            f"{len(found)} files of {math.fsum(each.duration for each in found):.2f} s" for found in self._recordings
        )
        flags = {"--speed_factors": self.speed_factors, "--noise_snr": self.noise_snr or list(_SNR)}
        return flags | {"--noise_dir": noises, "--rir_dir": rooms}

    @cached_property
    def _recordings(self) -> tuple[list[Utterance], list[Utterance]]:
        # The channels of a room response are different microphones, and their mean would be a comb filter.
        return recordings_in(self.noise_dir, "--noise_dir"), recordings_in(self.rir_dir, "--rir_dir", channel=0)


def _numbers(value: Any) -> list[float]:
    try:
        return [] if value is None else np.ravel(value).astype(float).tolist()
    except ValueError:
        return [math.nan]
