"""Keeping a stream's held-out clips for the whole run, in a temporary file that has no name."""

import mmap
import tempfile
import weakref
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from ..audio.decoders import Decoder, open_audio
from ..audio.held import Held
from ..utterance import Utterance


class Spool:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self._kept = dict[tuple[str, str], _Spooled]()

    def keep(self, clip: Utterance) -> Utterance:
        """The segments of one recording share it. A large one is in a file already."""
        if not (isinstance(held := clip.audio, Held) and (content := held.in_memory)):
            return clip
        if (key := (held.name, held.digest())) not in self._kept:
            self._kept[key] = _Spooled(self, self.file.tell(), self.file.write(content), *key)
            self.file.flush()
        return replace(clip, audio=self._kept[key])


@dataclass(frozen=True, eq=False)
class _Spooled:
    spool: Spool
    start: int
    size: int
    name: str
    content_digest: str

    def __str__(self) -> str:
        return self.name

    def open(self) -> AbstractContextManager[Decoder]:
        """Mapped, as forked workers share the file's position."""
        with mmap.mmap(self.spool.file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            return open_audio(whole[self.start : self.start + self.size], self.name)

    def digest(self) -> str:
        return self.content_digest
