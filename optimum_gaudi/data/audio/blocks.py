"""Decoded audio, and the names of what can be wrong with it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Frames = NDArray[np.float32]
"""`[samples, channels]`"""
Repairs = dict[str, str]
"""What was wrong with a file, worded to follow "3 clips", and a sentence on it that follows the file's name."""

TRUNCATED, DAMAGED, GAPS, UNDERSTATED = "truncated", "damaged", "with gaps", "longer than their header says"
LOST, SYLLABLE_SECONDS = "with audio missing", 0.2
"""Damage that takes this much from a clip may take a word, which its transcript still has."""
BLOCK = 1 << 16


class Block(NamedTuple):
    frames: Frames
    rate: int


class UnreadAudioError(OSError):
    """The libraries read only the start of a file."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"only its first {seconds:.2f} s can be read, and more follows, as when files are joined")


def silence(seconds: float, rate: int, channels: int) -> Iterator[Block]:
    for left in range(round(seconds * rate), 0, -BLOCK):
        yield Block(np.zeros((min(left, BLOCK), channels), np.float32), rate)
