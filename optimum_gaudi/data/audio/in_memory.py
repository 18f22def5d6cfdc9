"""Audio that is in memory: a caller's bytes, an open file's content, a pipe's, or a dataset's cell."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import UsageError, first_line
from .blocks import Block, Repairs
from .decoders import AudioError, Decoder, open_audio
from .tails import Content
from .waveforms import ArrayClip


@dataclass(frozen=True, eq=False)
class InMemoryAudio:
    content: Content = field(repr=False)
    """A server's upload may wait in a temporary file."""
    name: str

    @classmethod
    def of_file(cls, file: Any, name: str) -> "InMemoryAudio":
        """All of a file, which stays open and where it was; of a stream, the rest."""
        try:
            if is_seekable := getattr(file, "seekable", bool)():
                position = file.tell()
                file.seek(0)
            try:
                content = file.read()
            finally:
                if is_seekable:
                    file.seek(position)
        except UnicodeError:
            content = None
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read {name} ({first_line(error)}). Pass a file that is open.") from error
        if not isinstance(content, bytes):
            raise UsageError(f"{name} is open as text. Open it with the mode 'rb'.")
        return cls(content, name)

    def __str__(self) -> str:
        return self.name

    def open(self) -> AbstractContextManager[Decoder]:
        return open_audio(self.content, self.name)

    def digest(self) -> str:
        return digest_of_value({"bytes": self.content[0 : len(self.content)]})


def digest_of_value(value: Mapping[str, Any]) -> str:
    content = (
        value.get("bytes") or repr(value.get("sampling_rate")).encode() + np.asarray(value.get("array", ())).tobytes()
    )
    return hashlib.sha256(content).hexdigest()[:32]


def open_value(value: Mapping[str, Any], name: str) -> AbstractContextManager[Decoder]:
    """What `datasets` keeps of a clip: "bytes", or an "array" with its "sampling_rate"."""
    if value.get("bytes") is not None:
        return open_audio(value["bytes"], name)
    if not value.get("sampling_rate"):
        raise AudioError(f"{name} has an array but no sampling_rate. Add one.")
    return nullcontext(_Samples(ArrayClip.from_array(name, value["array"], value["sampling_rate"])))


class _Samples:
    def __init__(self, clip: ArrayClip) -> None:
        self._clip, self.channels, self.seconds = clip, clip.frames.shape[1], clip.duration
        self.repairs: Repairs = {}

    def blocks(self, start: float) -> Iterator[Block]:
        yield Block(self._clip.frames[round(start * self._clip.sampling_rate) :], self._clip.sampling_rate)
