"""Finding speech that a window's text leaves out. Whisper skips what it takes for said already."""

from collections.abc import Sequence
from itertools import pairwise

from ....models.silero import RATE
from ...segmenters.speech import SpeechChunk

# No token is this long to say. A timestamp may be off by less.
_LONGEST_TOKEN = int(1.3 * RATE)
# Without alignment heads or timestamps, only a text that is far too short shows a loss.
_FEWEST_BYTES_PER_SECOND = 9

Gap = tuple[int, int]


def gap_between(chunk: SpeechChunk, stretches: Sequence[Gap]) -> Gap | None:
    """Of the `stretches` that have one token or none, that with most speech, if it has too much."""
    longest = max(stretches, key=lambda stretch: chunk.speech_in(*stretch))
    return longest if chunk.speech_in(*longest) >= _LONGEST_TOKEN else None


def is_long(chunk: SpeechChunk, gap: Gap) -> bool:
    """Too long for a drawn-out word or a laugh."""
    return chunk.speech_in(*gap) >= 2 * _LONGEST_TOKEN


def is_scant(chunk: SpeechChunk, text: str) -> bool:
    return (seconds := chunk.speech_after(0) / RATE) > 3 and len(text.encode()) < _FEWEST_BYTES_PER_SECOND * seconds


def parts_around(chunk: SpeechChunk, start: int, end: int, gap: Gap | None) -> list[tuple[int, int, bool]]:
    """The samples from `start` to `end`, divided in pauses. Each part says whether it holds most of the `gap`.

    The cuts are the pauses at the gap's edges, else the longest pause.
    """
    lengths = dict(zip(chunk.pauses, (chunk.phrases[1:, 0] - chunk.phrases[:-1, 1]).tolist(), strict=True))
    pauses = [each for each in lengths if chunk.speech_in(start, each) and chunk.speech_in(each, end)]
    edges = {min([start, *pauses, end], key=lambda cut: chunk.speech_in(*sorted((cut, edge)))) for edge in gap or ()}
    cuts = sorted(edges - {start, end}) or sorted(pauses, key=lambda pause: -lengths[pause])[:1]
    parts = list(pairwise([start, *cuts, end]))
    shares = [chunk.speech_in(max(first, gap[0]), min(last, gap[1])) if gap else 0 for first, last in parts]
    return [(*part, share == max(shares) > 0) for part, share in zip(parts, shares, strict=True)]
