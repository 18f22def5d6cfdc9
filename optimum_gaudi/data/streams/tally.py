"""What all ranks have read of a stream: for the corpora's shares, and to stop a run that loses too much."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...errors import UsageError
from .lanes import Source

MOST_UNASKED_SHARE = 0.1
# A stream's first buffers may be unlike the rest, so losses are judged against at least this much of it.
_SECONDS_TO_JUDGE_BY, _CLIPS_TO_JUDGE_BY = 10 * 3600, 5000
_WEIGHT_OF_THE_SAMPLE = 100


@dataclass(frozen=True)
class Tally:
    places: Sequence[float]
    seconds: Sequence[float]
    """For each corpus: the places that it has filled in buffers, and its audio in those that was fit."""
    clips: int = 0
    unreadable: int = 0
    lost_seconds: float = 0.0
    """To limits that the user did not set."""

    def __add__(self, other: "Tally") -> "Tally":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Tally(*(np.add(*pair).tolist() for pair in pairs))

    def places_for(self, sources: Sequence[Source], weights: Sequence[float], places: int, ranks: int) -> list[float]:
        """Each corpus's part of a rank's next buffer, which makes up for what it has had too little or too much."""
        guessed = _WEIGHT_OF_THE_SAMPLE * np.array([source.seconds_per_clip for source in sources])
        rates = (guessed + self.seconds) / (_WEIGHT_OF_THE_SAMPLE + np.array(self.places))
        total = sum(self.seconds) + places * ranks / (weights / rates).sum()
        wanted = np.maximum(np.multiply(weights, total) - self.seconds, 0) / rates
        return np.round(places * wanted / wanted.sum()).tolist()

    def check(self, sources: Sequence[Source], unasked: str | None, unreadable: str | None, has_ended: bool) -> None:
        """The texts tell of the latest such clips."""
        clips = 0 if has_ended else min(sum(source.count or 0 for source in sources), _CLIPS_TO_JUDGE_BY)
        if unreadable and 2 * self.unreadable > max(self.clips, clips):
            raise UsageError(f"{self.unreadable} of {self.clips} clips so far could not be read. {unreadable}")
        expected = 0 if has_ended else sum((source.count or 0) * source.seconds_per_clip for source in sources)
        total = sum(self.seconds) + self.lost_seconds
        if unasked and self.lost_seconds > MOST_UNASKED_SHARE * max(total, min(expected, _SECONDS_TO_JUDGE_BY)):
            share = self.lost_seconds / total
            raise UsageError(f"{share:.0%} of the training audio so far has been left out, in clips {unasked}")
