"""Reading the timestamps among a window's tokens."""

from collections.abc import Sequence
from typing import NamedTuple


class Span(NamedTuple):
    start: int
    """In samples of the window."""
    end: int
    tokens: list[int]


def spans_of(tokens: Sequence[int], timestamps: range, tick: int, length: int) -> tuple[list[Span], Span | None]:
    """Those that a timestamp closes, and the one that the model opened or wrote last and did not close, if any."""
    spans: list[Span] = []
    opened: int | None = None
    text: list[int] = []
    for token in tokens:
        latest = spans[-1].end if spans else 0
        time = max(min((token - timestamps.start) * tick, length), latest)
        if token not in timestamps:
            text.append(token)
        elif text:
            spans.append(Span(min(latest if opened is None else opened, time), time, text))
            opened, text = None, []
        else:
            opened = time
    if opened is None and not text:
        return spans, None
    return spans, Span((spans[-1].end if spans else 0) if opened is None else opened, length, text)
