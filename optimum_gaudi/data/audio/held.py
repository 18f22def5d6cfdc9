"""Audio from an archive or a store, which is read once and held while it is worked on."""

import hashlib
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from .decoders import AudioError, Decoder, open_audio
from .tails import FileContent

_BYTES_IN_MEMORY = 4 << 20


class Held:
    """Much of it waits in a temporary file that has no name."""

    def __init__(self, name: str, version: Any = None, digest: str = "", problem: str | None = None) -> None:
        """The `version` changes when the content does, and is known without reading that."""
        self.name, self.version, self._digest = name, version, digest
        self.problem = problem or f"{name} was read once, and is no longer held."
        self._content: Any = None
        self.size = 0
        self.offset = 0
        """In its tar shard, a byte at which reading can start to get its clips."""

    def __str__(self) -> str:
        return self.name

    def fill(self, source: IO[bytes]) -> "Held":
        piece = source.read(_BYTES_IN_MEMORY)
        digest, self._content = hashlib.sha256(piece), piece
        self.size = len(piece)
        if more := source.read(_BYTES_IN_MEMORY):
            weakref.finalize(self, (file := tempfile.TemporaryFile()).close)  # noqa: SIM115
            file.write(piece)
            while more:
                file.write(more)
                digest.update(more)
                self.size += len(more)
                more = source.read(_BYTES_IN_MEMORY)
            file.flush()
            # By a path, the segments of a long recording share what examining it has shown.
            self._content = f"/proc/{os.getpid()}/fd/{file.fileno()}" if sys.platform == "linux" else FileContent(file)
        self._digest = digest.hexdigest()[:32]
        return self

    @property
    def in_memory(self) -> bytes | None:
        return self._content if isinstance(self._content, bytes) else None

    @contextmanager
    def open(self) -> Iterator[Decoder]:
        """A generator, so that this object and its file last for as long."""
        if self._content is None:
            raise AudioError(self.problem)
        with open_audio(self._content, self.name) as decoder:
            yield decoder

    def digest(self) -> str:
        return self._digest
