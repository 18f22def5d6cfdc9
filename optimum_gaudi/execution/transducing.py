"""The loop around a transducer's step. Encoded clips enter free slots together, and each leaves as soon as it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..errors import UsageError
from ..models.transducer.boosting import MOST_ARCS, MOST_ARCS_OF_A_NODE, Automaton
from ..models.transducer.search import ADVANCE, FRAME, IDLE, TOKEN
from .runner import Runner
from .stepping import DOES_NOT_ADVANCE, STEPS_PER_READ, Counts, Stepper

Path = NDArray[np.float32]
"""`[N, 4]`: every step through a clip, blanks included, in the columns of the search's trace."""
_STEPS_PER_READ_ON_A_CPU = 2


@dataclass(eq=False)
class Walk:
    frames: int
    hotwords: Automaton | None = None
    owner: Any = None
    table: int = 0
    parts: list[Path] = field(default_factory=list)

    @property
    def path(self) -> Path:
        steps = np.concatenate(self.parts)
        return steps[steps[:, TOKEN] != IDLE]


class Walks(Stepper):
    def __init__(
        self, runner: Runner, model: Any, slots: int, frames: int, counts: Counts, takes_hotwords: bool = True
    ) -> None:
        """For the runner's `model` or its prepared copy, and clips of up to so many `frames`."""
        is_quick_to_read = runner.backend.is_synchronous and not runner.plan.is_static
        self._history = _STEPS_PER_READ_ON_A_CPU if is_quick_to_read else STEPS_PER_READ
        settings = slots, frames, self._history, takes_hotwords, runner.plan.is_static
        key = *settings, model is runner.model, model.config.max_symbols_per_step, model.durations
        super().__init__(runner, key, lambda: model.search(model, *settings), model.search.GRAPHS, counts)
        self._size, self.busy = slots, dict[int, Walk]()
        self._unread: tuple[Callable[[], list[Tensor]], dict[int, Walk]] | None = None

    @property
    def room(self) -> int:
        return self._size - len(self.busy)

    def admit(self, encoded: Tensor, walks: Sequence[Walk]) -> None:
        """One for each of the first rows of `encoded` `[B, T, H]`. The filler after them needs `room` too."""
        self._backend.mark_step()  # Or the encoder's graph would differ with whether a list is loaded next.
        free = sorted(set(range(self._size)) - self.busy.keys())[: len(encoded)]
        for slot, walk in zip(free, walks, strict=False):
            walk.table, self.busy[slot] = self._table_for(walk.hotwords), walk
        rows = [(slot, self.busy[slot].frames, self.busy[slot].table) for slot in free[: len(walks)]]
        rows += [(slot, 0, 0) for slot in free[len(walks) :]]
        self.launch("admit", encoded, torch.tensor(rows, dtype=torch.int32))

    def advance(self) -> list[Walk]:
        """Reads the steps that the last call launched, launches the next, and returns the walks that have ended.

        Whatever the caller launches between two calls thus runs while the host waits for that read.
        """
        ended = self._read()
        if self.busy:
            if not self.is_static:
                self.state.slots, self.state.boosts = max(self.busy) + 1, any(x.table for x in self.busy.values())
            for _ in range(self._history):
                trace = self.launch("step")
            self.counts.steps += self._history
            self.counts.slot_steps += self._history * self.state.slots
            self._unread = self._backend.fetch_later([trace]), dict(self.busy)
        return ended

    def complete(self, encoded: Tensor, walks: Sequence[Walk]) -> list[Path]:
        self.admit(encoded, walks)
        while self.busy:
            self.advance()
        return [walk.path for walk in walks]

    def drop(self, is_unwanted: Callable[[Walk], bool]) -> None:
        self.busy = {slot: walk for slot, walk in self.busy.items() if not is_unwanted(walk)}

    def _read(self) -> list[Walk]:
        if self._unread is None:
            return []
        (fetch, walks), self._unread, ended = self._unread, None, []
        trace, most = fetch()[0].numpy().copy(), self.state.model.config.max_symbols_per_step
        self.counts.reads += 1
        self.counts.busy_slot_steps += int((trace[list(walks), :, TOKEN] != IDLE).sum())
        reached = (trace[:, -1, FRAME] + trace[:, -1, ADVANCE]).tolist()
        for slot, walk in walks.items():
            if self.busy.get(slot) is walk:
                walk.parts.append(trace[slot])
                if reached[slot] >= walk.frames:
                    ended.append(self.busy.pop(slot))
                elif len(walk.parts) * self._history > most * walk.frames:
                    raise UsageError(DOES_NOT_ADVANCE)
        return ended

    def _table_for(self, hotwords: Automaton | None) -> int:
        """A list is sent to the device once, and stays until its table is needed for another."""
        if hotwords is None:
            return 0
        if (table := (loaded := self.state.loaded).pop(hotwords.key, None)) is None:
            if (table := len(loaded) + 1) > self._size:
                used = {walk.table for walk in self.busy.values()}
                table = loaded.pop(next(key for key, each in loaded.items() if each not in used))
            spare = MOST_ARCS - len(hotwords.arcs) if self.is_static else MOST_ARCS_OF_A_NODE
            arcs = F.pad(torch.from_numpy(hotwords.arcs), (0, 0, 0, spare))
            self.launch("load", torch.tensor([table]), torch.from_numpy(hotwords.starts), arcs)
        loaded[hotwords.key] = table
        return table
