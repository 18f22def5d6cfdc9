"""Holding out a share of a corpus, so that no voice or recording is on both sides."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..utterance import Utterance


def _file(clip: Utterance) -> str:
    """Without its folder, so that a corpus may move."""
    return os.path.splitext(os.path.basename(str(clip.audio)))[0]


def _recording(clip: Utterance) -> str | None:
    return clip.recording or (None if clip.offset is None else _file(clip))


def _clip(clip: Utterance) -> str:
    return f"{clip.id} {clip.offset}"


_GROUPS: dict[str, Callable[[Utterance], str | None]] = {
    "speakers": lambda clip: clip.speaker,
    "recordings": _recording,
    "clips": _clip,
}


@dataclass(frozen=True)
class Holdout:
    """Groups are taken in the order of their names' hashes. So it can also tell of clips that it was not made of."""

    groups: str
    last: bytes
    """The hash of the last that is taken."""
    spared: frozenset[bytes]
    """Groups before that one which would have made it too large."""

    @classmethod
    def of(cls, clips: Sequence[Utterance], share: float) -> "Holdout | None":
        """At least one group, and never all. None if there is only one clip."""
        for groups, name_of in _GROUPS.items():
            if len(set(map(name_of, clips)) - {None}) > 1:
                sizes = Counter(_hash(groups, clip) for clip in clips)
                wanted, taken, spared = max(round(share * len(clips)), 1), 0, set[bytes]()
                most = min(max(2 * wanted, min(sizes.values())), len(clips) - 1)
                for last in sorted(sizes):
                    if taken + sizes[last] > most:
                        spared.add(last)
                    elif (taken := taken + sizes[last]) >= wanted:
                        break
                return cls(groups, last, frozenset(spared))
        return None

    def __call__(self, clip: Utterance) -> bool:
        return (own := _hash(self.groups, clip)) <= self.last and own not in self.spared


def _hash(groups: str, clip: Utterance) -> bytes:
    """A clip without a speaker goes with its recording."""
    name = _GROUPS[groups](clip) or _recording(clip) or _clip(clip)
    return hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest()
