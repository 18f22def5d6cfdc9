"""Voice activity detection: which 32 ms steps of a recording are speech."""

from collections.abc import Iterator, Sequence
from itertools import count, repeat
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ...data.audio.waveforms import Waveform
from ...models.silero import CONTEXT, STEP, State, silero
from .windows import Windows

_STEPS_AT_A_TIME = 1024
_LIKELY, _LIKELY_STEPS = 0.5, 3
# Silero misses quiet speech. So it gets each step with the loudest of the last two seconds raised to this level.
_LEVEL, _LEVEL_STEPS, _MOST_GAIN = 0.03, 64, 1000
_MUTE_LEVEL, _MUTE_STEPS = 1e-5, 8


class Step(NamedTuple):
    """32 ms."""

    start: int
    """In samples of the clip."""
    samples: Waveform
    is_speech: bool


class SpeechMeter:
    """Silero, and what it remembers of the audio so far."""

    def __init__(self) -> None:
        self._before, self._levels = np.zeros(CONTEXT, np.float32), np.zeros(_LEVEL_STEPS, np.float32)
        self._state: State | None = None

    def probabilities(self, block: Waveform) -> list[float]:
        """That of speech, for each step of the next `block`."""
        padded = np.concatenate([self._before, block, np.zeros(-len(block) % STEP, np.float32)])
        rows = sliding_window_view(padded, CONTEXT + STEP)[::STEP]
        centred = rows - np.einsum("ij->i", rows)[:, None] / np.float32(CONTEXT + STEP)
        levels = np.sqrt(np.einsum("ij,ij->i", centred, centred) / np.float32(CONTEXT + STEP))
        self._before, self._levels = block[-CONTEXT:].copy(), np.concatenate([self._levels[1 - _LEVEL_STEPS :], levels])
        gains = _LEVEL / sliding_window_view(self._levels, _LEVEL_STEPS).max(1).clip(_LEVEL / _MOST_GAIN, _LEVEL)
        return self._measure(torch.from_numpy(rows * gains[:, None]).float(), levels)

    def _measure(self, rows: torch.Tensor, levels: Waveform) -> list[float]:
        probabilities, self._state = silero()(rows, self._state)
        return probabilities.tolist()


class LiveMeter(SpeechMeter):
    """A muted line sends zeros. After a second of those Silero misses short words, so it then begins afresh."""

    def __init__(self) -> None:
        super().__init__()
        self._mute = 0

    def _measure(self, rows: torch.Tensor, levels: Waveform) -> list[float]:
        found, first = list[float](), 0
        for end, level in enumerate(levels.tolist(), 1):
            self._mute = (self._mute + 1) * (level < _MUTE_LEVEL)
            if self._mute == _MUTE_STEPS or end == len(rows):
                found += super()._measure(rows[first:end], levels[first:end])
                first = end
            if self._mute == _MUTE_STEPS:
                self._mute, self._state = 0, None
        return found


class Judge:
    """Speech starts with some likely steps in a row, and lasts until one is half as likely."""

    def __init__(self) -> None:
        self.threshold, self._unsure, self._is_speech = _LIKELY, 0, False

    def __call__(self, probabilities: Sequence[float]) -> list[bool]:
        """For the steps that are settled. The last few may yet turn out to begin speech, and come in a later call."""
        unsure, is_speech, likely = self._unsure, self._is_speech, self.threshold
        flags = [False] * unsure
        for probability in probabilities:
            if is_speech:
                is_speech = probability >= likely / 2
            elif (unsure := (unsure + 1) * (probability >= likely)) == _LIKELY_STEPS:
                flags[len(flags) + 1 - unsure :], is_speech, unsure = [True] * (unsure - 1), True, 0
            flags.append(is_speech)
        self._unsure, self._is_speech = unsure, is_speech
        return flags[: len(flags) - unsure]


class VoiceDetector(SpeechMeter):
    def __init__(self) -> None:
        super().__init__()
        self._blocks, self._judge = Windows(_STEPS_AT_A_TIME * STEP, _STEPS_AT_A_TIME * STEP), Judge()
        self._unsure, self._next = list[Waveform](), 0

    def feed(self, samples: Waveform | None) -> Iterator[Step]:
        """The steps that are settled. None ends the audio."""
        for _, block, _ in self._blocks.feed(samples):
            flags = self._judge(self.probabilities(block) if len(block) else [])
            whole = len(block) // STEP * STEP
            rows = [*block[:whole].reshape(-1, STEP), *[block[whole:]] * (whole < len(block))]
            if 2 * sum(flags) < len(flags):  # Or a few steps of speech would keep all the silence in memory.
                rows = [row.copy() for row in rows]
            rows = self._unsure + rows
            self._unsure = rows[len(flags) :]
            first, self._next = self._next, self._next + len(flags) * STEP
            yield from map(Step._make, zip(range(first, self._next, STEP), rows, flags, strict=False))
        if samples is None:
            yield from map(Step, count(self._next, STEP), self._unsure, repeat(False))


class AllSpeech:
    """In the place of a detector."""

    def __init__(self) -> None:
        self._steps = Windows(STEP, STEP)

    def feed(self, samples: Waveform | None) -> Iterator[Step]:
        return (Step(start, step, True) for start, step, _ in self._steps.feed(samples) if len(step))
