"""Judging what was written for a window, and trying again at a higher temperature. The thresholds are OpenAI's."""

import zlib
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from ....data.audio.waveforms import Waveform
from ....models.whisper.decoding.search import Request, Written

_REPETITIVE, _UNSURE, _SILENT = 2.4, -1.0, 0.6


class Attempt(NamedTuple):
    written: Written
    temperature: float
    compression_ratio: float

    @property
    def is_repetitive(self) -> bool:
        return self.compression_ratio > _REPETITIVE

    @property
    def is_unsure(self) -> bool:
        return self.written.avg_logprob < _UNSURE

    def figures(self) -> dict[str, float]:
        return {
            "avg_logprob": self.written.avg_logprob,
            "compression_ratio": self.compression_ratio,
            "no_speech_prob": self.written.no_speech_prob,
            "temperature": self.temperature,
        }


def best_attempt(
    request: Request,
    audio: Waveform,
    temperatures: Sequence[float],
    decode: Callable[[Sequence[int]], str],
    may_repeat: bool,
) -> Generator[Request, Written, Attempt | None]:
    """The first that passes, else the likeliest that does not repeat itself. None for a window without speech.

    With one temperature nothing is judged. The draws are seeded by the audio, and by nothing else.
    With `may_repeat`, a text that repeats itself is returned at once: the speaker may have, too.
    """
    attempts, seed = [], zlib.crc32(audio.tobytes())
    for temperature in temperatures:
        seed = zlib.crc32(b"again", seed)
        written = yield request._replace(temperature=temperature, seed=seed)
        text = decode(written.tokens).strip().encode()
        attempts.append(attempt := Attempt(written, temperature, len(text) / len(zlib.compress(text))))
        if len(temperatures) == 1 or (may_repeat if attempt.is_repetitive else not attempt.is_unsure):
            return attempt
        if attempt.is_unsure and written.no_speech_prob > _SILENT:
            return None
    return max(attempts, key=lambda each: (not each.is_repetitive, each.written.avg_logprob))
