"""Which steps of a recording are speech."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ...data.audio.waveforms import Waveform
from .silero import CONTEXT, STEP, silero

_STEPS_AT_A_TIME = 1024
# Speech starts with so many likely steps in a row, and lasts until one is unlikely.
_LIKELY, _LIKELY_STEPS, _UNLIKELY = 0.5, 3, 0.25
# Silero misses quiet speech. So it hears each step with the loudest of the last two seconds raised to this level.
_LEVEL, _LEVEL_STEPS, _MOST_GAIN = 0.03, 64, 1000


class Step(NamedTuple):
    """32 ms."""

    start: int
    """In samples of the clip."""
    samples: Waveform
    is_speech: bool


def steps_of(blocks: Iterable[Waveform]) -> Iterator[Step]:
    unsure, is_speech = list[Step](), False
    for index, (samples, probability) in enumerate(_probabilities(blocks)):
        unsure.append(Step(index * STEP, samples, False))
        is_speech = probability >= (_UNLIKELY if is_speech else _LIKELY) and (is_speech or len(unsure) >= _LIKELY_STEPS)
        if is_speech or probability < _LIKELY:
            yield from (Step(step.start, step.samples, is_speech) for step in unsure)
            unsure.clear()
    yield from unsure


def _probabilities(blocks: Iterable[Waveform]) -> Iterator[tuple[Waveform, float]]:
    before, levels, state = np.zeros(CONTEXT, np.float32), np.zeros(_LEVEL_STEPS, np.float32), None
    for chunk in _chunks(blocks, _STEPS_AT_A_TIME * STEP):
        padded = np.pad(np.concatenate([before, chunk]), (0, -len(chunk) % STEP))
        rows = sliding_window_view(padded, CONTEXT + STEP)[::STEP]
        levels = np.concatenate([levels[1 - _LEVEL_STEPS :], rows.std(1)])
        gains = _LEVEL / sliding_window_view(levels, _LEVEL_STEPS).max(1).clip(_LEVEL / _MOST_GAIN, _LEVEL)
        probabilities, state = silero()(torch.from_numpy(rows * gains[:, None]).float(), state)
        before = chunk[-CONTEXT:]
        for index, probability in enumerate(probabilities.tolist()):
            yield chunk[index * STEP :][:STEP], probability


def _chunks(blocks: Iterable[Waveform], size: int) -> Iterator[Waveform]:
    """Equally long but for the last, so that the way a file is decoded changes nothing."""
    held, count = list[Waveform](), 0
    for block in blocks:
        held.append(block)
        if (count := count + len(block)) >= size:
            joined, count = np.concatenate(held), count % size
            yield from joined[: len(joined) - count].reshape(-1, size)
            held = [joined[len(joined) - count :]]
    if count:
        yield np.concatenate(held)
