"""The loop around a decoder's step. Each slot of its batch runs a task, and takes the next when that one ends."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends import backend_of
from ..errors import UsageError
from ..models.whisper.decoding.search import Request, Written
from ..models.whisper.prompts import DETECT
from .plan import ExecutionPlan
from .runner import Runner
from .stepping import DOES_NOT_ADVANCE, STEPS_PER_READ, Counts, Stepper

MOST_SPANS = 15
# Whole vectors, so that the order of a row's sums does not depend on how long its neighbours are.
_POSITIONS_AT_A_TIME = 32

Writing = Generator[Request, Written, Any]
Task = Callable[["Slot"], Writing]
"""It has its slot encode a window, then yields each request and is sent what was written."""


class Slot:
    """What a task can have done at once, between two steps."""

    writing: Writing
    request: Request
    position: int
    """The furthest that it can have got."""

    def __init__(self, batch: "Batch", index: int, owner: object) -> None:
        self._batch, self.index, self.owner = batch, index, owner

    def encode(self, features: Tensor) -> None:
        """`[1, bins, frames]`."""
        self._batch.run("encode", self.index, features.to(self._batch.state.model.dtype))

    def detect(self, start: int, spans: Sequence[tuple[int, int]] = ()) -> Tensor:
        """Scores `[1 + N, V]` of the languages: in the whole window, and in each of `spans` of its frames."""
        batch, whole = self._batch, (0, self._batch.state.model.config.max_source_positions)
        rows = torch.tensor([whole, *spans, *[whole] * (MOST_SPANS - len(spans)) * batch.is_static], dtype=torch.int32)
        return batch.read(batch.run("detect", self.index, torch.tensor([[start]]), rows))[: 1 + len(spans)]

    def with_language(self, prompt: Sequence[int], among: Sequence[int] = ()) -> list[int]:
        """`prompt`, with what the window sounds like in the place of DETECT: one of the tokens `among`, or any."""
        if DETECT not in prompt:
            return list(prompt)
        scores = self.detect(prompt[0]).numpy()[0]
        language = max(among, key=scores.__getitem__) if among else int(scores.argmax())
        return [language if token == DETECT else token for token in prompt]

    def align(
        self, prompt: Sequence[int], text: Sequence[int], frames: int, confidences: bool
    ) -> tuple[Tensor, Tensor]:
        """The probability of each token of `text`; and for those and the end, the affinity to the first `frames`.

        The probabilities are half of the work, and mean nothing unless `confidences` are asked for.
        """
        batch, tokens = self._batch, [*prompt, *text]
        batch.state.confidences = confidences or batch.is_static
        sizes = torch.tensor([len(tokens), frames], dtype=torch.int32)
        rows = batch.read(batch.run("align", self.index, batch.padded(tokens, batch.state.length), sizes))
        return rows[len(prompt) - 1 : len(tokens) - 1, 0], rows[len(prompt) - 1 : len(tokens), 1 : 1 + frames]


class Batch(Stepper):
    def __init__(self, runner: Runner, slots: int, beams: int, counts: Counts, no_speech: int | None = None) -> None:
        """`no_speech` is the token whose probability is reported."""
        kind = runner.backend.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        model = runner.prepare(autocast)
        make, settings = model.decoding_state, (slots, beams, autocast, no_speech, runner.plan.is_static)
        key = *settings, make.constants_of(model)
        super().__init__(runner, key, lambda: make(model, *settings), make.GRAPHS, counts)
        self.state.model = model
        self.state.rules.load(model.generation_config)
        self._size, self._busy = slots, dict[int, Slot]()
        self._steps_per_read = 1 if kind == "cpu" and not self.is_static else STEPS_PER_READ

    @property
    def room(self) -> int:
        return self._size - len(self._busy)

    @property
    def has_room(self) -> bool:
        return self.room > 0

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def start(self, task: Task, owner: object = None) -> None:
        """In a free slot, and as far as its first request."""
        slot = Slot(self, min(set(range(self._size)) - self._busy.keys()), owner)
        slot.writing, self._busy[slot.index] = task(slot), slot
        self._resume(slot, None)

    def drop(self, owner: object) -> None:
        """End the tasks that were started for `owner`."""
        for slot in [slot for slot in self._busy.values() if slot.owner is owner]:
            self._busy.pop(slot.index).writing.close()

    def advance(self) -> None:
        """Take some steps, and let each task whose text has ended go on."""
        if not self.is_static:
            self._narrow()
        for _ in range(self._steps_per_read):
            report = self.run("step", None)
        self.counts.steps += self._steps_per_read
        self.counts.slot_steps += self._steps_per_read * self.state.slots
        report = self.read(report)
        done = report[:, 0].tolist()
        for slot in list(self._busy.values()):
            slot.position += self._steps_per_read
            if done[slot.index]:
                written = Written.of(report[slot.index], slot.request, self.state.end)
                self.counts.busy_slot_steps += written.steps
                self._resume(slot, written)
            elif slot.position >= slot.request.limit:
                raise UsageError(DOES_NOT_ADVANCE)

    def complete(self, tasks: Sequence[Task]) -> None:
        waiting = list(reversed(tasks))
        while waiting or self._busy:
            self.start(waiting.pop()) if waiting and self.has_room else self.advance()

    def run(self, graph: str, slot: int | None, *inputs: Tensor) -> Tensor:
        return self.launch(graph, *(inputs if slot is None else (torch.tensor([slot]), *inputs)))

    def read(self, tensor: Tensor) -> Tensor:
        self.counts.reads += 1
        return tensor.cpu()

    def padded(self, tokens: Sequence[int], length: int) -> Tensor:
        return torch.tensor([[*tokens, *[0] * (length - len(tokens)) * self.is_static]])

    def _resume(self, slot: Slot, written: Any) -> None:
        try:
            request = slot.writing.send(written)
        except StopIteration:
            del self._busy[slot.index]
            return
        slot.request, slot.position = request, len(request.context)
        if request.context:
            self.run("prefill", slot.index, self.padded(request.context, self.state.length // 2))
        self.run("restart", slot.index, *request.as_tensors(self.state.length))

    def _narrow(self) -> None:
        """Where a new shape is free, a step covers only the slots and the positions that are in use."""
        state, busy = self.state, self._busy
        for free in sorted(set(range(len(busy))) - busy.keys()):
            busy[free] = slot = busy.pop(max(busy))
            state.move(slot.index, free)
            slot.index = free
        reach = max(slot.position for slot in busy.values()) + self._steps_per_read
        state.positions = min(-(-reach // _POSITIONS_AT_A_TIME) * _POSITIONS_AT_A_TIME, state.length)
        state.slots, state.samples = len(busy), any(slot.request.temperature for slot in busy.values())


class StaticDecoder:
    """Decodes one window in each row, for `generate`."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.counts = runner, Counts()

    @classmethod
    def default_for(cls, model: Any) -> "StaticDecoder":
        return cls(Runner(model, ExecutionPlan.best_for(backend_of(next(model.parameters())), training=False)))

    def serves(self, model: Any) -> bool:
        return self.runner.model is model and self.runner.backend.device.type == model.device.type

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model makes its own.

    def __call__(
        self, features: Tensor, prompts: Sequence[Sequence[int] | None], limit: int, beams: int = 1
    ) -> list[list[int]]:
        """Each row's tokens between its prompt and the end: `limit` with the prompt. A row without one is filler."""
        texts: list[list[int]] = [[] for _ in prompts]
        rows, limit = features.split(1), min(limit, self.runner.model.config.max_target_positions)

        def write(row: int, prompt: Sequence[int], slot: Slot) -> Writing:
            slot.encode(rows[row])
            texts[row] = (yield Request(slot.with_language(prompt), limit)).tokens

        tasks = [partial(write, row, prompt) for row, prompt in enumerate(prompts) if prompt and len(prompt) < limit]
        with self.runner.exclusive():
            Batch(self.runner, len(prompts), beams, self.counts).complete(tasks)
        return texts
