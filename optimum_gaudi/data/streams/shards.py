"""The parts of a streamed corpus. Each is read from front to back, and by itself."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...stores import is_url
from ..audio.held import Held
from ..corpora.archives.finding import Archive
from ..corpora.archives.reading import clips_of, listed_clips
from ..corpora.layouts.common import ReadOptions
from ..corpora.member_lists import Block
from ..corpora.remote import Stores
from ..corpora.streaming import fetched
from ..utterance import Utterance

Wanted = Callable[[Utterance], bool]
_CLIPS_PER_SHARD = 250


class Mark(NamedTuple):
    """Where reading can start without what lies before: a byte, and the number of the first clip there."""

    offset: int = 0
    number: int = 0


class Shard(ABC):
    name: str
    split: str | None = None
    """That of all its clips, if its name tells."""
    count: int | None = None
    """Of its clips, once that is known."""
    guess: float | None = None
    """Of its clips, until then."""
    size: int = 0
    """In bytes, if its count is to be guessed from that."""

    def listed(self) -> list[Utterance] | None:
        """Its clips, if a manifest has them. No audio is read."""
        return None

    def judging(self, wanted: Wanted) -> Wanted:
        """`wanted`, for clips that have yet to be given this shard's split."""

        def is_wanted(clip: Utterance) -> bool:
            clip.split = self.split or clip.split
            return wanted(clip)

        return is_wanted

    @abstractmethod
    def read(self, first: int, mark: Mark, wanted: Wanted) -> Iterator[tuple[int, Utterance]]:
        """The clips with their numbers, from `first` or an earlier one. Those that are not `wanted` may be missing."""


def has_failed(clip: Utterance) -> bool:
    """Whether it only stands for something that could not be read."""
    return isinstance(clip.audio, Held) and not clip.audio.version


class TarShard(Shard):
    def __init__(self, archive: Archive, options: ReadOptions, split: str | None) -> None:
        self._archive, self._options = archive, options
        self.name, self.split, self.size = archive.id, split, archive.version[0]

    def listed(self) -> list[Utterance] | None:
        return listed_clips(self._archive, self._options)

    def read(self, first: int, mark: Mark, wanted: Wanted) -> Iterator[tuple[int, Utterance]]:
        return enumerate(clips_of(self._archive, self._options, mark.offset), mark.number)


class ListShard(Shard):
    """Clips that name their files or objects."""

    def __init__(self, name: str, clips: Callable[[], list[Utterance]], stores: Stores, split: str | None) -> None:
        self.name, self._clips, self._stores, self.split = name, clips, stores, split

    @classmethod
    def of_block(cls, block: Block, options: ReadOptions, stores: Stores, split: str | None) -> "ListShard":
        name = f"{os.path.basename(block.place)}, line {block.lines.number}"
        return cls(name, lambda: block.clips(options), stores, split)

    @classmethod
    def dividing(cls, clips: Sequence[Utterance], stores: Stores) -> Iterator["ListShard"]:
        """Each has clips from all over the list, but for objects: the segments of one share its download."""
        count = -(-len(clips) // _CLIPS_PER_SHARD)
        for number in range(count):
            run = slice(number * _CLIPS_PER_SHARD, (number + 1) * _CLIPS_PER_SHARD)
            own = list(clips[run if is_url(clips[0].audio) else slice(number, None, count)])
            (shard := cls(own[0].id, own.copy, stores, None)).count = len(own)
            yield shard

    def listed(self) -> list[Utterance]:
        return self._clips()

    def read(self, first: int, mark: Mark, wanted: Wanted) -> Iterator[tuple[int, Utterance]]:
        return with_audio([pair for pair in enumerate(self._clips()[first:], first) if wanted(pair[1])], self._stores)


def with_audio(pairs: Sequence[tuple[int, Utterance]], stores: Stores) -> Iterator[tuple[int, Utterance]]:
    if not any(is_url(clip.audio) for _, clip in pairs):
        return iter(pairs)
    held = fetched(stores, (clip for _, clip in pairs), bool)
    return ((number, clip) for (number, _), (_, clip) in zip(pairs, held, strict=True))
