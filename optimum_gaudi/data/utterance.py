"""The one record behind every corpus layout."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .audio import Waveform, read_audio, read_duration


@dataclass(frozen=True)
class Utterance:
    id: str
    audio: Path
    text: str | None = None
    """The transcript as the corpus has it."""
    split: str | None = None

    @cached_property
    def duration(self) -> float:
        """Seconds, read from the file's header on first use."""
        return read_duration(self.audio)

    def load(self, sampling_rate: int) -> Waveform:
        return read_audio(self.audio, sampling_rate)
