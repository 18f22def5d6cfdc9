"""A sample of many clips, or of a few long ones."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ..data.audio.decoders import AudioError
from ..data.audio.waveforms import Clip, Waveform, sample_count
from .windows import slide


def excerpts(clips: Sequence[Clip], rate: int, width: int, most: int) -> list[tuple[Clip, Waveform]]:
    """Evenly spaced among all stretches of up to `width` samples. Damaged clips are for the caller to report."""
    lengths = np.array([sample_count(clip, rate) for clip in clips], np.int64)
    counts = np.where(lengths >= rate // 10, -(-lengths // width), 0)
    ends, total, found = counts.cumsum(), int(counts.sum()), []
    wanted = {(2 * index + 1) * total // (2 * min(most, total)) for index in range(min(most, total))}
    for index in np.unique(np.searchsorted(ends, sorted(wanted), side="right")):
        with suppress(AudioError):
            for number, window in enumerate(
                slide(clips[index].blocks(rate), width, width, 1), ends[index] - counts[index]
            ):
                if number in wanted and len(window.samples) >= rate // 10:
                    found.append((clips[index], window.samples.copy()))
    return found
