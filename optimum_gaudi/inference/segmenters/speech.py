"""Cutting a recording at its pauses into speech chunks, which fit one window and are decoded side by side."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data.audio.waveforms import Waveform
from ...models.silero import RATE, STEP
from .vad import AllSpeech, Step, VoiceDetector


def _steps(seconds: float) -> int:
    return round(seconds * RATE / STEP)


_MARGIN = _steps(0.4)
"""What stays of a pause on each side of speech, where the pause is at least `_SKIPPED` long."""
_SKIPPED = _steps(2)
_UNUSUAL = _steps(5)
"""A short clip with a pause this long does not stay whole."""
_BETWEEN_WORDS, _BETWEEN_CUES, _BETWEEN_SENTENCES = _steps(0.25), _steps(1.5), _steps(1)
Weigh = Callable[[int, int], float]


class AudioBuffer:
    """The audio that a decoder has yet to settle, and where in its clip each moment is.

    Positions count the samples that were put in, which for a `SpeechChunk` lack the long pauses.
    """

    end_of_speech = 0

    def __init__(self, is_whole: bool) -> None:
        self.samples: Waveform = np.zeros(0, np.float32)
        self.position, self.is_whole = 0, is_whole
        """Where `samples` begin, and whether the buffer gets all of a short clip."""

    def extend(self, samples: Waveform) -> None:
        self.samples = np.concatenate([self.samples, samples])

    def skip(self, length: int) -> None:
        self.samples, self.position = self.samples[length:], self.position + length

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

    def place(self, start: int, end: int, weigh: Weigh | None = None) -> tuple[int, int, int]:
        """In the clip, and without a pause at either end. The last number changes at each long pause.

        A word has a function to `weigh` spans, and stays within the phrase that weighs most.
        """
        return start, end, 0


class SpeechChunk(AudioBuffer):
    def __init__(
        self, samples: Waveform, starts: NDArray[Any], is_speech: NDArray[Any], is_whole: bool = False
    ) -> None:
        """Each step has its start in the clip, and whether it is speech."""
        super().__init__(is_whole)
        self.samples, self._all, self._starts, self._is_speech = samples, samples, starts, is_speech
        self._length, self._speech = len(samples), np.flatnonzero(is_speech)
        self.phrases, self._stretches = self._runs(_BETWEEN_WORDS), self._runs(_BETWEEN_CUES)
        self.end_of_speech = int(self.phrases[-1, 1])

    @classmethod
    def of(cls, steps: Sequence[Step], is_whole: bool = False) -> "SpeechChunk":
        starts, samples, is_speech = zip(*steps, strict=True)
        return cls(np.concatenate(samples), np.array(starts), np.array(is_speech), is_whole)

    def speech_after(self, position: int) -> int:
        return (len(self._speech) - int(self._speech.searchsorted(-(-position // STEP)))) * STEP

    def speech_in(self, start: int, end: int) -> int:
        return self.speech_after(start) - self.speech_after(end)

    @property
    def pauses(self) -> list[int]:
        """The middle of each between two phrases."""
        return ((self.phrases[:-1, 1] + self.phrases[1:, 0]) // 2).tolist()

    def part(self, start: int, end: int) -> "SpeechChunk | None":
        """None if it would hold no speech."""
        first, last = start // STEP, -(-end // STEP) if end >= self._length else end // STEP
        samples, is_speech = self._all[first * STEP : last * STEP], self._is_speech[first:last]
        return SpeechChunk(samples, self._starts[first:last], is_speech) if is_speech.any() else None

    def in_a_pause(self, position: int) -> int:
        pauses = np.stack([self.phrases[:-1, 1], self.phrases[1:, 0]], 1)
        near = pauses[(pauses[:, 0] - _MARGIN * STEP <= position) & (position <= pauses[:, 1] + _MARGIN * STEP)]
        return int(near[0].mean()) if len(near) else position

    @property
    def has_long_pause(self) -> bool:
        return len(self._stretches) > 1

    def place(self, start: int, end: int, weigh: Weigh | None = None) -> tuple[int, int, int]:
        runs = self.phrases if weigh else self._stretches
        overlaps = np.minimum(runs[:, 1], end) - np.maximum(runs[:, 0], start)
        first, last = runs[overlaps.argmax()].tolist()
        if weigh and len(touched := runs[overlaps > 0].tolist()) > 1:
            first, last = max(touched, key=lambda run: weigh(max(run[0], start), min(run[1], end)))
        stretch = int(np.searchsorted(self._stretches[:, 0], first, "right"))
        if overlaps.max() < 0:  # The model finds something where the detector does not.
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


class SpeechSegmenter:
    """Cuts chunks of at most `window` samples. With `joins`, one may hold the speech on both sides of a long pause."""

    def __init__(self, window: int, is_short: bool, joins: bool, detects: bool = True) -> None:
        """A clip that `is_short` stays whole unless it has long pauses. Unless it `detects`, all audio is speech."""
        self._detector = VoiceDetector() if detects else AllSpeech()
        self._most, self._is_short, self._joins = window // STEP, is_short, joins
        self._all, self._kept = list[Step](), list[Step]()
        self._pause, self._since_speech = deque[Step](maxlen=_SKIPPED), _SKIPPED

    def feed(self, samples: Waveform | None) -> Iterator[SpeechChunk]:
        """None ends the audio."""
        steps: Iterable[Step] = self._detector.feed(samples)
        if self._is_short:
            self._all += steps
            self._is_short = len(self._all) <= self._most + 1  # A header may promise less than there is.
            steps = self._all if samples is None or not self._is_short else ()
            if steps and self._is_short and self._stays_whole():
                yield SpeechChunk.of(self._all, is_whole=True)
                return
        for step in steps:
            self._kept.append(step) if step.is_speech and not self._since_speech else self._keep(step)
            while len(self._kept) > self._most:
                yield from self._cut()
        while samples is None and self._kept:
            yield from self._cut()

    def _stays_whole(self) -> bool:
        speech = _speech_in(self._all)
        longest, inner = np.diff([-1, *speech, len(self._all)]).max(), np.diff(speech).max(initial=0)
        return bool(len(speech) and longest <= _UNUSUAL and (self._joins or inner <= _BETWEEN_CUES))

    def _keep(self, step: Step) -> None:
        """Of a long pause, only the margins are kept."""
        if step.is_speech:
            self._kept += [*(list(self._pause)[-_MARGIN:] if self._since_speech >= _SKIPPED else self._pause), step]
            self._pause.clear()
            self._since_speech = 0
        else:
            self._since_speech += 1
            (self._kept if self._since_speech <= _MARGIN else self._pause).append(step)

    def _cut(self) -> Iterator[SpeechChunk]:
        steps = self._kept[: self._most + 1]
        cut = len(steps) if len(steps) <= self._most else best_cut(steps)
        cut = cut if self._joins else min(cut, _first_long_pause(steps))
        del self._kept[:cut]
        if len(_speech_in(steps[:cut])):
            yield SpeechChunk.of(steps[:cut])


def _speech_in(steps: Sequence[Step]) -> NDArray[np.intp]:
    return np.frombuffer(bytes([step.is_speech for step in steps]), bool).nonzero()[0]


def best_cut(steps: Sequence[Step]) -> int:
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
