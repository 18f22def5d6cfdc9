"""Dividing live audio into turns: where its speaker pauses, or where its client says."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...data.audio.waveforms import Waveform
from ...models.silero import RATE, STEP
from .speech import best_cut
from .vad import Judge, Step

# Where the client commits, it may send minutes of silence first. So much of that belongs to the turn.
_LEAD = 5 * RATE
_LONGEST_DETECTED = 30 * RATE


@dataclass(frozen=True)
class Detection:
    threshold: float = 0.5
    prefix: int = 3 * RATE // 10
    silence: int = RATE // 2
    """In samples: what a turn has before its speech, and the pause that ends it."""


class Began(NamedTuple):
    start: int


class Piece(NamedTuple):
    """Of a turn. It is the whole, unless that is too long for one pass of the model."""

    start: int
    samples: Waveform
    has_speech: bool
    silence: int
    """The samples at its end."""
    ends_the_turn: bool


class Turns:
    """Positions count a session's samples. However the audio is divided into frames, its turns are the same."""

    def __init__(self, longest: int, skips: bool) -> None:
        """A piece has up to the `longest` samples. Unless it `skips`, all that the client commits passes for speech."""
        self.detection: Detection | None = None
        """None if the client ends the turns."""
        self._longest, self._skips, self._judge = longest, skips, Judge()
        self._steps, self._unjudged = deque[Step](), np.zeros(0, np.float32)
        self._judged = self._measured = 0
        self._start = 0
        """Of what belongs to no earlier turn."""
        self._speech: tuple[int, int] | None = None
        """Where the open piece's speech begins and ends."""

    @property
    def end(self) -> int:
        return self._judged + len(self._unjudged)

    @property
    def speech(self) -> tuple[int, int] | None:
        return self._speech

    @property
    def may_end_soon(self) -> bool:
        """Whether a pause has begun that will end the turn within half a second, if it lasts."""
        if not (self._speech and self.detection):
            return False
        pause = self.end - self._speech[1]
        return pause > 0.15 * RATE and self.detection.silence - pause < RATE // 2

    @property
    def start(self) -> int:
        return max(self._start, self._steps[0].start if self._steps else self._judged)

    def add(self, samples: Waveform) -> Waveform:
        """Returns the whole steps that are new, whose probabilities `judge` must be given next."""
        self._unjudged = np.concatenate([self._unjudged, samples])
        first, self._measured = self._measured, self.end // STEP * STEP
        return self._unjudged[first - self._judged : self._measured - self._judged]

    def judge(self, probabilities: Sequence[float]) -> Iterator[Began | Piece]:
        self._judge.threshold = (self.detection or Detection()).threshold
        for is_speech in self._judge(probabilities):
            step = Step(self._judged, self._unjudged[:STEP], is_speech or not (self.detection or self._skips))
            self._unjudged, self._judged = self._unjudged[STEP:], self._judged + STEP
            if self._judged > self._start:
                yield from self._take(step)

    def commit(self) -> Piece:
        """All that has come since the last turn."""
        if not (self._speech or self.detection or self._skips) and self.end > self.start:
            self._speech = self.start, self.end
        return self._piece(self.end, True)

    def audio(self, start: int, end: int) -> Waveform:
        steps = [step for step in self._steps if start - STEP < step.start < end]
        first = steps[0].start if steps else self._judged
        return np.concatenate([*(step.samples for step in steps), self._unjudged])[start - first : end - first]

    def _take(self, step: Step) -> Iterator[Began | Piece]:
        detection, end = self.detection, step.start + STEP
        self._steps.append(step._replace(samples=step.samples.copy()))
        if not self._speech:
            self._forget(step.start - (detection.prefix if detection else _LEAD))
        if step.is_speech and not self._speech:
            yield Began(self.start)
        if step.is_speech:
            self._speech = self._speech[0] if self._speech else step.start, end
        if detection and self._speech and end - self._speech[1] >= max(detection.silence, 1):
            yield self._piece(end, True)
        # The steps that are not judged yet may be committed at any time.
        elif end + 4 * STEP - self.start > (min(self._longest, _LONGEST_DETECTED) if detection else self._longest):
            yield from self._cut()

    def _cut(self) -> Iterator[Began | Piece]:
        steps = list(self._steps)
        cut, had_speech = steps[best_cut(steps)].start, bool(self._speech)
        piece = self._piece(cut, bool(self.detection))
        yield from [piece] * had_speech
        if speech := [step.start for step in self._steps if step.is_speech]:
            self._speech = speech[0], speech[-1] + STEP
            yield Began(cut)

    def _piece(self, end: int, ends_the_turn: bool) -> Piece:
        start, speech, self._speech = self.start, self._speech, None
        samples = self.audio(start, end)
        self._forget(end)
        has_speech = speech is not None and speech[0] < end
        return Piece(start, samples, has_speech, max(end - speech[1], 0) if speech else 0, ends_the_turn)

    def _forget(self, before: int) -> None:
        self._start = max(self._start, before)
        while self._steps and self._steps[0].start + STEP <= self._start:
            self._steps.popleft()
