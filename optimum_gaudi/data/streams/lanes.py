"""One rank's share of a pass over a corpus, and how far it has been read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from threading import Event
from typing import NamedTuple

import numpy as np

from ..corpora.remote import Stores
from ..utterance import Utterance
from .shards import ListShard, Mark, Shard, Wanted, has_failed

LANES = 8
"""So many shards are read side by side, so that a buffer mixes them."""
_BYTES_PER_PLACE = 1 << 19


@dataclass(frozen=True)
class Source:
    """What is trained on of one corpus."""

    name: str
    shards: Sequence[Shard]
    wanted: Wanted
    count: float | None
    """About how many clips are wanted. None if that cannot be told."""
    seconds_per_clip: float
    """That are fit to train on, in the mean."""
    is_known: bool
    """Whether all its clips were seen in advance."""
    is_screened: bool = False

    @classmethod
    def of_list(cls, name: str, clips: Sequence[Utterance]) -> "Source":
        shards, seconds = list(ListShard.dividing(clips, Stores(()))), sum(clip.duration for clip in clips)
        for shard in shards:
            shard.guess = shard.count
        return cls(name, shards, bool, len(clips), seconds / len(clips), True, True)


class Piece(NamedTuple):
    """The clips `first`, `first + step` and so on of a shard, up to `end`. Reading can start at the mark."""

    shard: int
    first: int = 0
    end: int | None = None
    step: int = 1
    offset: int = 0
    number: int = 0

    def size(self, source: Source) -> float:
        last = (source.shards[self.shard].guess or 0) if self.end is None else self.end
        return max(last - self.first, 1) / self.step


def deal(source: Source, pieces: Sequence[Piece], rank: int, ranks: int) -> list[list[Piece]]:
    """A rank's lanes. All ranks get about as many clips, and each clip goes to one, however wrong the guesses are."""
    if source.count is None:
        whole = len(pieces) // ranks * ranks
        shared = (x._replace(first=x.first + rank * x.step, step=x.step * ranks) for x in pieces[whole:])
        own = [*pieces[rank:whole:ranks], *shared]
    else:
        sizes, own = [piece.size(source) for piece in pieces], []
        low, high = (sum(sizes) * each / ranks for each in (rank, rank + 1))
        for piece, size, before in zip(pieces, sizes, np.cumsum([0, *sizes]).tolist(), strict=False):
            first = 0 if rank == 0 else _cut(low - before, size)
            end = None if rank == ranks - 1 else _cut(high - before, size)
            if first is not None and first != end:
                last = piece.end if end is None else piece.first + end * piece.step
                own.append(piece._replace(first=piece.first + first * piece.step, end=last))
    return [own[lane::LANES] for lane in range(min(LANES, len(own)))]


def _cut(place: float, size: float) -> int | None:
    """How many of a piece's clips lie before that `place` in it. None for all."""
    return None if round(place) >= size else max(round(place), 0)


class Lane:
    """Pieces that are read one after the other. It looks one clip ahead, so it knows when it has ended."""

    def __init__(self, source: Source, pieces: Sequence[Piece], is_stopped: Event) -> None:
        self._source, self._is_stopped, self.pieces = source, is_stopped, list(pieces)
        """What is left."""
        self._coming, self._next = self._clips(), list[Utterance]()

    def take(self, places: float) -> tuple[list[Utterance], float]:
        """Clips that fill so many of a buffer's `places`, and those that they do. Each takes one, or a large one more.

        What could not be read takes none, since a lane that is opened in the middle of a shard may not meet it.
        """
        taken, used = list[Utterance](), 0.0
        while (clip := self._next.pop() if self._next else next(self._coming, None)) is not None:
            if used >= places and not has_failed(clip):
                self._next.append(clip)
                break
            is_new = not (taken and taken[-1].audio is clip.audio)
            used += 0 if has_failed(clip) else max(getattr(clip.audio, "size", 0) * is_new / _BYTES_PER_PLACE, 1)
            taken.append(clip)
        return taken, used

    def _clips(self) -> Iterator[Utterance]:
        while self.pieces:
            piece = self.pieces[0]
            shard, mark = self._source.shards[piece.shard], Mark(piece.offset, piece.number)
            is_wanted = shard.judging(self._source.wanted)
            for number, clip in shard.read(piece.first, mark, is_wanted):
                if self._is_stopped.is_set():
                    raise InterruptedError("The stream has been closed")
                if piece.end is not None and number >= piece.end:
                    break
                if (offset := getattr(clip.audio, "offset", 0)) > mark.offset:
                    mark = Mark(offset, number)
                is_own = number >= piece.first and (number - piece.first) % piece.step == 0
                if is_own and (has_failed(clip) or is_wanted(clip)):
                    self.pieces[0] = piece._replace(first=number, offset=mark.offset, number=mark.number)
                    clip.corpus = self._source.name
                    yield clip
            del self.pieces[0]
