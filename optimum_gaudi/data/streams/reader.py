"""One rank's reading of all corpora, a buffer at a time."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import numpy as np

from ..utterance import Utterance
from .lanes import LANES, Lane, Piece, Source, deal

State = list[dict[str, Any]]
"""For each corpus, the number of its "pass" and the pieces that are left in its "lanes"."""


class Reader:
    def __init__(self, sources: Sequence[Source], seed: int, rank: int, ranks: int) -> None:
        self._sources, self._seed, self._rank, self._ranks = sources, seed, rank, ranks
        self._is_stopped, self._passes = Event(), [0] * len(sources)
        self._lanes: list[list[Lane]] = [[] for _ in sources]
        self.begin(0)

    @property
    def state(self) -> State:
        pairs = zip(self._passes, self._lanes, strict=True)
        return [{"pass": number, "lanes": [[*x.pieces] for x in lanes if x.pieces]} for number, lanes in pairs]

    def restore(self, states: Sequence[State]) -> None:
        """From those of all ranks. If there are others now, what is left is dealt anew."""
        for index, source in enumerate(self._sources):
            own = [state[index] for state in states]
            lanes = [[[Piece(*piece) for piece in lane] for lane in each["lanes"]] for each in own]
            if len(states) == self._ranks:
                self._open(index, own[self._rank]["pass"], lanes[self._rank])
            else:
                left = [piece for of_a_rank in lanes for lane in of_a_rank for piece in lane]
                self._open(index, max(each["pass"] for each in own), deal(source, left, self._rank, self._ranks))

    def begin(self, number: int) -> None:
        """That pass over all corpora."""
        for index in range(len(self._sources)):
            self._begin(index, number)

    @property
    def has_ended(self) -> bool:
        return not any(lane.pieces for lanes in self._lanes for lane in lanes)

    def read_evenly(self, places: int) -> tuple[list[Utterance], list[float]]:
        """So that all corpora end together. Also returns the places that each has filled."""
        clips, used = list[Utterance](), [0.0] * len(self._sources)
        while (left := places - sum(used)) > 0 and not self.has_ended:
            sizes = [
                sum(piece.size(source) for lane in lanes for piece in lane.pieces)
                for source, lanes in zip(self._sources, self._lanes, strict=True)
            ]
            for index, size in enumerate(sizes):
                used[index] += self._take(index, left * size / sum(sizes), clips)
        return clips, used

    def read_endlessly(self, places: Sequence[float]) -> tuple[list[Utterance], list[float]]:
        """So many of each corpus. One that ends begins again, unless this rank gets nothing of it."""
        clips, used = list[Utterance](), [0.0] * len(self._sources)
        for index, wanted in enumerate(places):
            in_vain = 0
            while used[index] < wanted and in_vain < 3:
                if not any(lane.pieces for lane in self._lanes[index]):
                    self._begin(index, self._passes[index] + 1)
                used[index] += (more := self._take(index, wanted - used[index], clips))
                in_vain = 0 if more else in_vain + 1
        return clips, used

    def close(self) -> None:
        self._is_stopped.set()

    def _take(self, index: int, places: float, clips: list[Utterance]) -> float:
        lanes, count = [lane for lane in self._lanes[index] if lane.pieces], math.ceil(places)
        shares = [(count + number) // len(lanes) for number in reversed(range(len(lanes)))]
        with ThreadPoolExecutor(LANES, "lane") as pool:
            results = list(pool.map(Lane.take, lanes, shares))
        clips += (clip for taken, _ in results for clip in taken)
        return sum(used for _, used in results)

    def _begin(self, index: int, number: int) -> None:
        order = np.random.default_rng([self._seed, index, number]).permutation(len(self._sources[index].shards))
        rank = (self._rank + number) % self._ranks  # In turn, as a corpus may have fewer clips than there are ranks.
        self._open(index, number, deal(self._sources[index], list(map(Piece, order.tolist())), rank, self._ranks))

    def _open(self, index: int, number: int, lanes: Sequence[Sequence[Piece]]) -> None:
        self._passes[index] = number
        self._lanes[index] = [Lane(self._sources[index], pieces, self._is_stopped) for pieces in lanes]
