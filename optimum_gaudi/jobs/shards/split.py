"""Which of a job's clips and tar shards each of its shards takes. No audio is read for that."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...checkpoints.identity import digest_of_all
from ...data.corpora.archives.finding import Archive
from ...data.corpora.inputs import Inputs, Unit
from ...errors import UsageError

MOST_SHARDS = 100_000


class Shard(NamedTuple):
    number: int
    total: int

    @classmethod
    def of(cls, given: Any) -> "Shard":
        """From "3/8", or a pair."""
        text = "/".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not found or not int(found[1]) < int(found[2]) <= MOST_SHARDS:
            raise UsageError(
                f"--shard is {text}. Give I/N, with I from 0 to N - 1 and N up to {MOST_SHARDS:,}, as 0/8."
            )
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"shard-{self.number:05}-of-{self.total:05}"


class Split:
    """Into runs of neighbours, so that a merge only strings them together. Each has about as much audio."""

    def __init__(self, inputs: Inputs, units: Sequence[Unit]) -> None:
        self.units, self.digest = units, digest_of_all([_identity(unit) for unit in units])
        weights = np.array(_weights(inputs, units), np.float64) + 1e-9
        self._middles = (weights.cumsum() - weights / 2) / weights.sum()

    def span(self, shard: Shard) -> range:
        return range(*self._middles.searchsorted([shard.number / shard.total, (shard.number + 1) / shard.total]))


def _identity(unit: Unit) -> str:
    """Without its folder, which another machine may have under another path."""
    return ascii(unit.id if isinstance(unit, Archive) else (unit.id, unit.offset, unit.channel))


def _weights(inputs: Inputs, units: Sequence[Any]) -> list[float]:
    """Seconds, if the manifest has them for all. Else bytes, and the mean where those would take a request."""
    if all(getattr(unit, "stated_duration", None) for unit in units):
        return [unit.stated_duration for unit in units]
    sizes = [unit.version[0] if isinstance(unit, Archive) else _size(inputs, unit) for unit in units]
    mean = np.mean([size for size in sizes if size is not None] or [1])
    return [mean if size is None else size for size in sizes]


def _size(inputs: Inputs, clip: Any) -> float | None:
    if isinstance(clip.audio, str) and clip.offset is None:
        if clip.audio in inputs.stores.versions:
            return inputs.stores.versions[clip.audio][0]
        with suppress(OSError, ValueError):
            return os.path.getsize(clip.audio)
    return None
