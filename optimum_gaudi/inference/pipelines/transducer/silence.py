"""Digital silence, which no microphone makes. A clip's features are normalised together, so it would shift them all."""

import numpy as np

from ....data.audio.waveforms import Waveform

# Three steps of 16-bit audio, which dither stays below; and in a quiet recording, 60 dB below its peak.
_LOUDEST, _SHARE_OF_THE_PEAK = 1e-4, 1e-3


def without_silence(samples: Waveform) -> tuple[int, Waveform]:
    """What lies between the silence at both ends, and where that begins."""
    levels = np.abs(samples)
    is_sound = levels > min(_LOUDEST, _SHARE_OF_THE_PEAK * levels.max(initial=0))
    first = int(is_sound.argmax())
    return first, samples[first : len(samples) - int(is_sound[::-1].argmax())]
