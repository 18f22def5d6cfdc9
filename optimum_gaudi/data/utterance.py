"""The one record behind every corpus layout."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from .audio.blocks import DAMAGED, LOST, TRUNCATED, Repairs
from .audio.decoders import AudioError, Decoder, open_audio
from .audio.waveforms import Alone, Waveform, check_channel, convert, in_sentences, sample_count

TOLERANCE_SECONDS = 0.1
"""Codecs pad, and manifests round, by less than this."""


class StoredAudio(Protocol):
    """Audio inside a dataset. Its `str` names it."""

    def open(self) -> AbstractContextManager[Decoder]: ...

    def digest(self) -> str:
        """Of its content."""


class Learned(NamedTuple):
    """What reading a clip has shown, which a worker passes on."""

    duration: float | None
    repairs: Repairs | None
    has_separate_voices: bool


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
    language: str | None = None
    script: tuple[tuple[str, str], ...] = ()
    """Each speaker and their part of `text`, where the transcript names them."""
    recording: str | None = None
    """The one that it was cut from, if the corpus says."""
    corpus: str | None = None
    """Which of a run's corpora it belongs to."""
    has_separate_voices: bool = field(default=False, init=False, compare=False, repr=False)
    """Whether decoding it has shown that its channels hold different speech."""
    _duration: float | None = field(default=None, init=False, compare=False, repr=False)
    _repairs: Repairs | None = field(default=None, init=False, compare=False, repr=False)

    @property
    def duration(self) -> float:
        """Seconds, read from the file's header on first use."""
        if self._duration is None:
            with self.open() as decoder:
                self._duration, self._repairs = self._span_in(decoder), decoder.repairs or None
        return self._duration

    @property
    def learned(self) -> Learned:
        return Learned(self._duration, self._repairs, self.has_separate_voices)

    @learned.setter
    def learned(self, value: Learned) -> None:
        self._duration, self._repairs, self.has_separate_voices = value

    @property
    def repairs(self) -> Repairs:
        """What its header, and once it is decoded its samples, have shown to be wrong."""
        return in_sentences(self._repairs or {}, str(self.audio))

    @property
    def is_cut_short(self) -> bool:
        """Whether its end is missing, and so presumably some of the words of its text."""
        return self.offset is None and TRUNCATED in (self._repairs or ())

    def trust_stated_duration(self) -> None:
        """Take the manifest's word, where it gives one, so that the file stays closed until it is decoded."""
        if self._duration is None:
            self._duration = self.stated_duration

    def segment(self, start: float, seconds: float) -> "Utterance":
        part = replace(self, offset=(self.offset or 0) + start, stated_duration=seconds)
        part.trust_stated_duration()
        return part

    def blocks(self, sampling_rate: int) -> Iterator[Waveform]:
        with self.open() as decoder:
            span = self._span_in(decoder)
            self._duration = span if self._duration is None else self._duration
            if span > self._duration + TOLERANCE_SECONDS:
                raise AudioError(f"{self.audio} is {span:.2f} s long, not {self._duration:g} s. Correct the manifest.")
            left, repairs = sample_count(self, sampling_rate), decoder.repairs
            blocks, alone = decoder.blocks(self.offset or 0), Alone()
            for block in convert(blocks, sampling_rate, self.channel, str(self.audio), repairs, alone):
                yield block[:left]
                if (left := left - len(block)) <= 0:
                    break
            if (missing := left / sampling_rate) > TOLERANCE_SECONDS:
                repairs.pop(DAMAGED, None)
                repairs[TRUNCATED if self.offset is None else LOST] = (
                    f"ends after {self._duration - missing:.2f} s of the {self._duration:.2f} s stated."
                )
            self._repairs, self.has_separate_voices = repairs or None, alone.shows_separate_voices

    def open(self) -> AbstractContextManager[Decoder]:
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
                f"{decoder.seconds:.2f} s. Give its times in seconds, or none if the file has been cut already."
            )
        return min(wanted, rest)
