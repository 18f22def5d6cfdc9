"""The one record behind every corpus layout."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Protocol

from .audio.decoders import AudioError, Decoder, open_audio
from .audio.waveforms import Waveform, check_channel, convert, sample_count

TOLERANCE_SECONDS = 0.1
"""Codecs pad, and manifests round, by less than this."""


class StoredAudio(Protocol):
    """Audio inside a dataset. Its `str` names it."""

    def open(self) -> AbstractContextManager[Decoder]: ...


@dataclass(slots=True)
class Utterance:
    id: str
    audio: str | StoredAudio
    text: str | None = None
    """The transcript as the corpus has it."""
    split: str | None = None
    offset: float | None = None
    """Where it starts, if it is a segment of a longer recording. `stated_duration` then ends it."""
    stated_duration: float | None = None
    channel: int | None = None
    label: str | None = None
    speaker: str | None = None
    _duration: float | None = field(default=None, init=False, compare=False, repr=False)

    @property
    def duration(self) -> float:
        """Seconds, read from the file's header on first use."""
        if self._duration is None:
            with self._open() as decoder:
                self._duration = self._span_in(decoder)
        return self._duration

    def trust_stated_duration(self) -> None:
        """Take the manifest's word, where it gives one, so that the file stays closed until it is decoded."""
        if self._duration is None:
            self._duration = self.stated_duration

    def segment(self, start: float, seconds: float) -> "Utterance":
        part = replace(self, offset=(self.offset or 0) + start, stated_duration=seconds)
        part.trust_stated_duration()
        return part

    def blocks(self, sampling_rate: int) -> Iterator[Waveform]:
        with self._open() as decoder:
            span = self._span_in(decoder)
            self._duration = span if self._duration is None else self._duration
            if span > self._duration + TOLERANCE_SECONDS:
                raise AudioError(f"{self.audio} is {span:.2f} s long, not {self._duration:g} s. Correct the manifest.")
            frames = decoder.blocks(round((self.offset or 0) * decoder.rate))
            left = sample_count(self, sampling_rate)
            for block in convert(frames, decoder.rate, sampling_rate, self.channel, str(self.audio)):
                yield block[:left]
                if (left := left - len(block)) <= 0:
                    break

    def _open(self) -> AbstractContextManager[Decoder]:
        return open_audio(self.audio, self.audio) if isinstance(self.audio, str) else self.audio.open()

    def _span_in(self, decoder: Decoder) -> float:
        check_channel(self.channel, decoder.channels, str(self.audio))
        if self.offset is None:
            return decoder.seconds
        rest = decoder.seconds - self.offset
        wanted = rest if self.stated_duration is None else self.stated_duration
        # Kaldi, too, lets a segment run half a second past the end.
        if rest < 0 or wanted > rest + 0.5:
            raise AudioError(
                f"{self.id} reaches {self.offset + max(wanted, 0):g} s, but {self.audio} ends at "
                f"{decoder.seconds:.2f} s. Give offsets and durations in seconds."
            )
        return min(wanted, rest)
