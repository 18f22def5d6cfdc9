"""From tokens to words, and from the alignment heads to their times."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from ....data.text.spelling import UNSPACED

_LONGEST_CHARACTER = 4
_STARTS_A_WORD = regex.compile(rf"\s|(?!\p{{M}}){UNSPACED}")
_ENDS_A_WORD = regex.compile(rf"{UNSPACED}[\p{{M}}\p{{P}}]*$")
_OPENS = regex.compile(r"\s*[\p{Ps}\p{Pi}\u00a1\u00bf]")
_SOUND = regex.compile(r"[\p{L}\p{N}]")


class Spelled(NamedTuple):
    text: str
    """With the space before it and its punctuation."""
    tokens: list[int]
    """The indices of those that are spoken, which punctuation is not."""


def words_of(tokens: Sequence[int], decode: Callable[[Sequence[int]], str], offset: int = 0) -> list[Spelled]:
    """Split at spaces, and in scripts without spaces wherever a token ends with a whole character."""
    groups: list[list[Spelled]] = []
    first = 0
    for end in range(1, len(tokens) + 1):
        text = decode(tokens[first:end])
        if text.endswith("\ufffd") and end - first < 2 * _LONGEST_CHARACTER and end < len(tokens):
            continue
        before = "".join(piece.text for piece in groups[-1]) if groups else ""
        is_begun = _SOUND.search(text) or _OPENS.match(text)
        if not groups or _STARTS_A_WORD.match(text) or (is_begun and _ENDS_A_WORD.search(before)):
            groups.append([])
        groups[-1].append(Spelled(text, list(range(offset + first, offset + end))))
        first = end
    words: list[Spelled] = []
    waiting: list[Spelled] = []
    for group in groups:
        waiting += group
        text = "".join(piece.text for piece in waiting)
        if spoken := [index for piece in waiting if _SOUND.search(piece.text) for index in piece.tokens]:
            words, waiting = [*words, Spelled(text, spoken)], []
        elif words and (group is groups[-1] or not _OPENS.match(text)):
            words[-1], waiting = words[-1]._replace(text=words[-1].text + text), []
    rest = Spelled("".join(piece.text for piece in waiting), [index for piece in waiting for index in piece.tokens])
    return [*words, rest] if rest.text.strip() else words


def entry_frames(affinity: NDArray[Any]) -> list[int]:
    """Where the best path through `[tokens, frames]` enters each row. It moves right, down or diagonally."""
    totals, frames = np.cumsum(affinity, 1, dtype=np.float64), np.arange(affinity.shape[1])
    best, entries, diagonals = totals[0], [np.zeros_like(frames)], [np.zeros(len(frames), bool)]
    for row, total in zip(affinity[1:], totals[1:], strict=True):
        shifted = np.append(-np.inf, best[:-1])
        diagonals.append(shifted >= best)
        # Entering at a frame and moving right gains the row's sum from there on.
        entering = np.maximum(best, shifted) - (total - row)
        running = np.maximum.accumulate(entering)
        entries.append(np.maximum.accumulate(np.where(entering >= running, frames, 0)))
        best = running + total
    found, frame = [], frames[-1]
    for entry, diagonal in zip(reversed(entries), reversed(diagonals), strict=True):
        found.append(int(entry[frame]))
        frame = found[-1] - int(diagonal[found[-1]])
    return found[::-1]
