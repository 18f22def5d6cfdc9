"""What every contender is given, and what it must do."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ...data.utterance import Utterance

Item = TypeVar("Item")

RATE = 16_000
PADDED_SECONDS = 20
"""optimum-habana pads every clip to this."""
PADDED = {"padding": "max_length", "max_length": PADDED_SECONDS * RATE}


@dataclass(frozen=True)
class BenchmarkOptions:
    model: str
    device: str
    clips: int
    """To transcribe."""
    steps: int
    """To train."""
    batch_size: int
    rounds: int
    language: str | None = None
    minutes: float = 10
    """Of a long recording."""
    workers: int | None = None
    hours: float = 3
    """Of each corpus that feeding is measured on."""
    speed: float | None = None
    """Of the stand-in device, in audio seconds per second. By default it is 70% of the host's."""


class Contender:
    def warm_up(self) -> str:
        """Meet every shape once. Returns a remark, such as the batching that proved best."""
        self.run()
        return ""

    def run(self) -> list[str] | None:
        """One pass over the clips, from their files on. Returns the transcripts, if it makes any."""

    def second_pass(self) -> float:
        """Its seconds."""
        self.run()
        started = time.perf_counter()
        self.run()
        return time.perf_counter() - started


@dataclass(frozen=True)
class Workload:
    options: BenchmarkOptions
    clips: Sequence[Utterance]
    scratch: Path
    test_clips: Sequence[Utterance] = ()
    """More clips, on which a peer's int8 setting must keep its WER."""


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def describe_streams(streams: int) -> str:
    return "one clip at a time" if streams == 1 else f"{streams} clips at once, a core each"
