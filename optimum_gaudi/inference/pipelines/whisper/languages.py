"""Which language each stretch of a clip is in."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....data.audio.waveforms import Waveform
from ....execution.decoding import MOST_SPANS, Slot
from ....models.silero import RATE
from ....models.whisper.prompts import DETECT
from ...segmenters.speech import SpeechChunk
from ...viterbi import cheapest_path

# In nats. A second of speech counts against a language by its log probability, within these limits.
_WORST, _LONGEST_SECONDS, _CHANGE = -3.0, 4.0, 4.0
# A language takes over only where the model, given that stretch by itself, is so sure of it.
_SURE = np.log(0.7)

Run = tuple[int, int, int]
"""The start and end of some samples of a chunk, and their language's token."""


class Prompts:
    """Gives a clip's prompts, for timestamps. Its windows must ask in order: a doubtful one follows the one before."""

    def __init__(self, tokens: list[int], among: Sequence[int] = ()) -> None:
        """Where `tokens` have DETECT, it is replaced by one of the tokens `among`."""
        self.tokens, self.among, self.detects = tokens, list(among), DETECT in tokens
        self._latest: int | None = None

    def prompt(self, language: int) -> list[int]:
        return [language if token == DETECT else token for token in self.tokens]

    def of_window(self, slot: Slot, samples: int) -> int:
        """The language of a window whose pauses are not known."""
        scores = self._scores(slot, [])[0]
        self._latest = self._unless_doubtful(scores, self._latest, samples >= _LONGEST_SECONDS * RATE)
        return self._latest

    def of_chunk(self, slot: Slot, chunk: SpeechChunk, tick: int, encode: Callable[[Waveform], None]) -> list[Run]:
        """For a chunk that `slot` has encoded. With several runs, the slot is left with other audio.

        The decoder first attends to one phrase at a time, which costs next to nothing. Only where that suggests a
        change is each part encoded by itself.
        """
        bounds = _bounds(chunk)
        spans = [(start // tick, max(end // tick, start // tick + 1)) for start, end in pairwise(bounds)]
        whole, *parts = self._scores(slot, spans if len(spans) > 1 else [])
        seconds = [min(chunk.speech_in(*span) / RATE, _LONGEST_SECONDS) for span in pairwise(bounds)]
        before = None if self._latest is None else self.among.index(self._latest)
        path = _best_path(np.maximum(parts or [whole], _WORST) * np.array(seconds)[:, None], before)
        changes = [bounds[index] for index in range(1, len(path)) if path[index] != path[index - 1]]
        runs = list(pairwise([0, *changes, bounds[-1]]))
        if len(runs) == 1:
            self._latest = self._unless_doubtful(whole, self._latest, path[0] != before)
            return [(0, bounds[-1], self._latest)]
        alone = []
        for start, end in runs:
            encode(chunk.samples[start:end])
            alone.append(self._scores(slot, [])[0])
        if self._latest is None:  # A doubtful start follows what comes after it.
            self._latest = self.among[next((each for each in alone if each.max() >= _SURE), whole).argmax()]
        found: list[Run] = []
        for (start, end), scores in zip(runs, alone, strict=True):
            self._latest = self._unless_doubtful(scores, self._latest, True)
            found.append((found.pop()[0] if found and found[-1][2] == self._latest else start, end, self._latest))
        if len(found) == 1:
            encode(chunk.samples)
        return found

    def _scores(self, slot: Slot, spans: Sequence[tuple[int, int]]) -> NDArray[Any]:
        return slot.detect(self.tokens[0], spans)[:, self.among].log_softmax(-1).numpy()

    def _unless_doubtful(self, scores: NDArray[Any], neighbour: int | None, is_long: bool) -> int:
        return self.among[scores.argmax()] if neighbour is None or (is_long and scores.max() >= _SURE) else neighbour


def _bounds(chunk: SpeechChunk) -> list[int]:
    """Each phrase begins in the pause before it, which is where the encoder notes its language."""
    longest = np.argsort(chunk.phrases[:-1, 1] - chunk.phrases[1:, 0], kind="stable")[: MOST_SPANS - 1]
    return [0, *np.take(chunk.pauses, np.sort(longest)).astype(int).tolist(), len(chunk.samples)]


def _best_path(scores: NDArray[Any], before: int | None) -> list[int]:
    """The column for each row of `scores`, when each change has a cost. So has leaving the column `before`."""
    costs = -scores
    if before is not None:
        costs[0] += _CHANGE * (np.arange(costs.shape[1]) != before)
    return cheapest_path(costs, [_CHANGE] * (len(costs) - 1))
