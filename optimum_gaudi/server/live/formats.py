"""A session's bytes as samples at the rate of voice detection."""

from functools import cache
from io import BytesIO

import numpy as np
import soundfile
import soxr

from ...data.audio.waveforms import Waveform
from ...models.silero import RATE

PCM, PCM_RATE = "audio/pcm", 24_000
_G711, _G711_RATE = {"audio/pcmu": "ULAW", "audio/pcma": "ALAW"}, 8000


class FrameDecoder:
    """A frame may end in the middle of a sample."""

    def __init__(self, format: str) -> None:
        self.format, self._rest = format, b""
        self.bytes_per_second = 2 * PCM_RATE if format == PCM else _G711_RATE
        self._resampler = soxr.ResampleStream(PCM_RATE if format == PCM else _G711_RATE, RATE, 1)

    def __call__(self, content: bytes) -> Waveform:
        if self.format != PCM:
            return self._resampler.resample_chunk(_values_of(self.format)[np.frombuffer(content, np.uint8)])
        content = self._rest + content
        self._rest = content[len(content) // 2 * 2 :]
        return self._resampler.resample_chunk(np.frombuffer(content, "<i2", len(content) // 2) / np.float32(2**15))

    def flush(self) -> Waveform:
        """What the resampler has held back. What follows is taken for a recording of its own."""
        samples = self._resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        self._resampler.clear()
        return samples


@cache
def _values_of(format: str) -> Waveform:
    raw = {"format": "RAW", "subtype": _G711[format], "samplerate": _G711_RATE, "channels": 1}
    return soundfile.read(BytesIO(bytes(range(256))), dtype="float32", **raw)[0]
