"""Cutting a recording at its pauses into passages, which fit one window and are decoded side by side."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from ...data.audio.waveforms import Waveform
from .silero import RATE, STEP
from .voice import Step, steps_of


def _steps(seconds: float) -> int:
    return round(seconds * RATE / STEP)


_MARGIN = _steps(0.4)
"""What stays of a pause on each side of speech, where the pause is at least `_SKIPPED` long."""
_SKIPPED = _steps(2)
_UNUSUAL = _steps(5)
"""A short clip with a pause this long is not heard whole."""
_BETWEEN_WORDS, _BETWEEN_CUES, _BETWEEN_SENTENCES = _steps(0.25), _steps(1.5), _steps(1)


class Passage:
    """Audio as Whisper hears it, and where in its clip each moment is. Positions are samples of the former."""

    end_of_speech = 0

    def __init__(self, blocks: Iterable[Waveform], is_whole: bool) -> None:
        self._blocks, self._held, self.position = iter(blocks), np.zeros(0, np.float32), 0
        self.is_whole = is_whole
        """Whether it is all of a short clip."""

    def peek(self, length: int) -> Waveform:
        """So many samples from `position` on, or all that are left."""
        while len(self._held) < length and (block := next(self._blocks, None)) is not None:
            self._held = np.concatenate([self._held, block])
        return self._held[:length]

    def skip(self, length: int) -> None:
        self._held, self.position = self._held[length:], self.position + length

    def speech_after(self, position: int) -> int | None:
        """How many samples of it are known to follow."""
        return None

    def in_clip(self, position: int) -> int:
        return position

    def in_a_pause(self, position: int) -> int:
        """The middle of a pause close by, if there is one. A timestamp is often a word late."""
        return position

    @property
    def has_long_pause(self) -> bool:
        return False

    def place(self, start: int, end: int, is_word: bool) -> tuple[int, int, int]:
        """In the clip, and without a pause at either end. The last number changes at each long pause."""
        return start, end, 0


class SpokenPassage(Passage):
    def __init__(self, steps: Sequence[Step], is_whole: bool = False) -> None:
        super().__init__([np.concatenate([step.samples for step in steps])], is_whole)
        self._starts = np.array([step.start for step in steps])
        self._length, self._speech = sum(len(step.samples) for step in steps), _speech_in(steps)
        self._phrases, self._stretches = self._runs(_BETWEEN_WORDS), self._runs(_BETWEEN_CUES)
        self.end_of_speech = int(self._phrases[-1, 1])

    def speech_after(self, position: int) -> int:
        return int((self._speech * STEP >= position).sum()) * STEP

    def in_a_pause(self, position: int) -> int:
        pauses = np.stack([self._phrases[:-1, 1], self._phrases[1:, 0]], 1)
        near = pauses[(pauses[:, 0] - _MARGIN * STEP <= position) & (position <= pauses[:, 1] + _MARGIN * STEP)]
        return int(near[0].mean()) if len(near) else position

    @property
    def has_long_pause(self) -> bool:
        return len(self._stretches) > 1

    def place(self, start: int, end: int, is_word: bool) -> tuple[int, int, int]:
        runs = self._phrases if is_word else self._stretches
        overlaps = np.minimum(runs[:, 1], end) - np.maximum(runs[:, 0], start)
        first, last = runs[overlaps.argmax()].tolist()
        stretch = int(np.searchsorted(self._stretches[:, 0], first, "right"))
        if overlaps.max() < 0:  # Whisper hears something where the detector does not.
            first, last = self._around(first, last, start, end)
        start = min(max(start, first), last - 1)
        return self.in_clip(start), self.in_clip(max(min(end, last) - 1, start)) + 1, stretch

    def _around(self, first: int, last: int, start: int, end: int) -> tuple[int, int]:
        """The run from `first` to `last`, widened towards `start` and `end` by the margin at most."""
        margin = _MARGIN * STEP
        return max(min(first, start), first - margin, 0), min(max(last, end), last + margin, self._length)

    def in_clip(self, position: int) -> int:
        return int(self._starts[position // STEP]) + position % STEP

    def _runs(self, pause: int) -> NDArray[np.int64]:
        """`[N, 2]`: the start and end of the speech between pauses of so many steps of the clip."""
        breaks = np.flatnonzero(np.diff(self._starts[self._speech]) > pause * STEP)
        edges = [self._speech[np.append(0, breaks + 1)] - 1, self._speech[np.append(breaks, -1)] + 1]
        return (np.stack(edges, 1) * STEP).clip(0, self._length)


def spoken_passages(blocks: Iterable[Waveform], window: int, is_short: bool, joins: bool) -> Iterator[SpokenPassage]:
    """Each has at most `window` samples. With `joins` one may hold the speech on both sides of a long pause."""
    steps = steps_of(blocks)
    if is_short:
        steps = iter(every := list(steps))
        speech = _speech_in(every)
        longest = np.diff([-1, *speech, len(every)]).max()
        if len(speech) and longest <= _UNUSUAL and (joins or np.diff(speech).max(initial=0) <= _BETWEEN_CUES):
            yield SpokenPassage(every, is_whole=True)
            return
    kept, held = _without_long_pauses(steps), list[Step]()
    while held := [*held, *islice(kept, window // STEP + 1 - len(held))]:
        cut = len(held) if len(held) <= window // STEP else _best_cut(held)
        cut = cut if joins else min(cut, _first_long_pause(held))
        if len(_speech_in(held[:cut])):
            yield SpokenPassage(held[:cut])
        held = held[cut:]


def _speech_in(steps: Sequence[Step]) -> NDArray[np.intp]:
    return np.flatnonzero([step.is_speech for step in steps])


def _without_long_pauses(steps: Iterable[Step]) -> Iterator[Step]:
    pause, since_speech = deque[Step](maxlen=_SKIPPED), _SKIPPED
    for step in steps:
        if step.is_speech:
            yield from chain(list(pause)[-_MARGIN:] if since_speech >= _SKIPPED else pause, [step])
            pause.clear()
            since_speech = 0
        elif (since_speech := since_speech + 1) <= _MARGIN:
            yield step
        else:
            pause.append(step)


def _best_cut(steps: Sequence[Step]) -> int:
    """In the last third, and in a long and late pause. Without a pause, at the quietest tenth of a second."""
    first, speech = len(steps) * 2 // 3, np.array([-1, *_speech_in(steps), len(steps)])
    starts, lengths = speech[:-1] + 1, np.diff(speech) - 1
    cuts = np.minimum(starts + np.minimum(lengths // 2, _MARGIN), len(steps) - 1)
    if (usable := (lengths > 0) & (cuts >= first)).any():
        merits = np.minimum(lengths / _BETWEEN_SENTENCES, 1) + 2 * cuts / len(steps)
        return int(cuts[np.where(usable, merits, 0).argmax()])
    powers = [float(np.square(step.samples).sum()) for step in steps[first - 1 :]]
    return first + int(np.convolve(powers, np.ones(3), "valid").argmin())


def _first_long_pause(steps: Sequence[Step]) -> int:
    speech = _speech_in(steps)
    breaks = np.flatnonzero(np.diff([steps[index].start for index in speech]) > _BETWEEN_CUES * STEP)
    return int(speech[breaks[0]]) + 1 + _MARGIN if len(breaks) else len(steps)
