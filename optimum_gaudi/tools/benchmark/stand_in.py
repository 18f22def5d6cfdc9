"""A stand-in for a card: it computes nothing, and is busy for as long as a card of its speed would be.

It gives plausible text at the pace of read speech, so that all the host's work on results is done too.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends import Backend
from ...execution.decoding import Task
from ...execution.runner import Runner
from ...execution.stepping import Counts
from ...inference.engine.slots import SlotBatcher
from ...inference.pipelines.base import Recognizer
from ...inference.pipelines.ctc.reading import FrameReader
from ...models.whisper.decoding.rules import end_token, timestamp_tokens
from ...models.whisper.decoding.search import Written

_TEXT = " the quick brown fox jumps over a lazy dog and then it runs home again"
_CHARACTERS_PER_SECOND, _TOKENS_PER_SECOND, _COMMON_TOKENS = 15, 3.5, 10_000


class StandIn(Backend):
    """Work queues up behind what it has, and only reading a result waits."""

    needs_static_shapes = True

    def __init__(self) -> None:
        super().__init__("cpu")
        self.start(0.0)

    def start(self, seconds_per_sample: float) -> None:
        """Forgets all work so far. Padding takes as long as real samples do."""
        self._cost, self.samples = seconds_per_sample, 0
        self.first_launch = self.free_at = 0.0

    def launch(self, samples: int) -> None:
        now = time.perf_counter()
        self.first_launch, self.samples = self.first_launch or now, self.samples + samples
        self.free_at = max(self.free_at, now) + samples * self._cost

    def fetch_later(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        done_at = self.free_at

        def fetch() -> list[Tensor]:
            if (left := done_at - time.perf_counter()) > 0:
                time.sleep(left)
            return tensors

        return fetch

    @property
    def idle_share(self) -> float:
        """Between its first work and the end of its last."""
        return 1 - self.samples * self._cost / (self.free_at - self.first_launch)


def install(device: StandIn, pipeline: Any) -> None:
    """In place of the pipeline's own device."""
    plan = replace(pipeline.runner.plan, backend=device)
    if isinstance(pipeline.batcher, SlotBatcher):
        pipeline.runner = Runner(pipeline.runner.model, plan)
        pipeline.batcher = _Slots(pipeline, device)
    else:
        pipeline.runner = encoder = _Encoder(pipeline, plan, device)
        pipeline.batcher = type(pipeline.batcher)(encoder, pipeline.frontend, None, _Selected())


class _Encoder(Runner):
    def __init__(self, pipeline: Any, plan: Any, device: StandIn) -> None:
        super().__init__(pipeline.runner.model, plan)
        frontend, spelling = pipeline.frontend, pipeline.decode.spelling
        tokens, _ = spelling.tokens(_TEXT)
        frames = len(_TEXT) / _CHARACTERS_PER_SECOND / pipeline.decode.frame_seconds
        pattern = [
            id for token in tokens for id in [token, *[spelling.blank] * max(round(frames / len(tokens)) - 1, 1)]
        ]

        @cache
        def outputs(rows: int, positions: int) -> list[Tensor]:
            ids = torch.tensor([*islice(cycle(pattern), int(frontend.frames(torch.tensor(positions))))])
            return [ids.expand(rows, -1), torch.full((rows, len(ids)), 0.9)]

        self._outputs, self._device, self._frontend = outputs, device, frontend

    def prepare(self, *_: Any, **__: Any) -> Any:
        return SimpleNamespace(device=self.model.device)

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        rows, positions = inputs["attention_mask"].shape
        self._device.launch(rows * positions * self._frontend.samples_per_position)
        return self._outputs(rows, positions)


class _Selected(FrameReader):
    def select(self, outputs: Any, tasks: Sequence[bool]) -> list[Tensor]:
        return outputs


class _Slots(SlotBatcher):
    def __init__(self, pipeline: Recognizer, device: StandIn) -> None:
        super().__init__(pipeline.runner, pipeline.batcher.rows_for(0), 1, None)
        self._decoder = _Decoder(pipeline, device)

    def warm_up(self, rehearsal: Task | None) -> None:
        self.batch, self.usage = self._decoder, type(self.usage)()  # type: ignore[assignment]

    def compute(self, chunks: Sequence[Any], tasks: Sequence[Any]) -> list[Any]:
        """As the other batcher's."""
        outputs: list[Any] = []

        def run(chunk: Any, task: Any, slot: Any) -> Any:
            outputs.append((yield from task(chunk.inputs, slot)))

        for chunk, task in zip(chunks, tasks, strict=True):
            self._decoder.start(partial(run, chunk, task))
            while self._decoder.is_busy:
                self._decoder.advance()
        return outputs


class _Decoder:
    """A `Batch` and its slots in one. A window's whole cost falls on encoding it."""

    def __init__(self, pipeline: Any, device: StandIn) -> None:
        self._pipeline, self._device, self.counts = pipeline, device, Counts()
        self._end, self._timestamps = end_token(pipeline.config), timestamp_tokens(pipeline.runner.model)
        self._busy = list[tuple[Any, Any, Callable[[], object], float]]()
        self._before = 0
        """The real samples that had been counted when the latest window was encoded."""

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    @property
    def has_room(self) -> bool:
        return len(self._busy) < self._pipeline.batcher.rows_for(0)

    def start(self, task: Any, owner: object = None) -> None:
        self._resume(task(self), None)

    def advance(self) -> None:
        writing, request, wait, seconds = self._busy.pop(0)
        wait()
        count = max(round(seconds * _TOKENS_PER_SECOND), 1)
        tokens = np.random.default_rng(count).integers(min(self._end, _COMMON_TOKENS), size=count).tolist()
        if request.timestamps:
            tokens = [self._timestamps[0], *tokens, self._timestamps[min(int(seconds * 50), len(self._timestamps) - 1)]]
        self._resume(writing, Written(tokens, -0.2, 0.0, False, len(tokens)))

    def encode(self, features: Tensor) -> None:
        self._device.launch(self._pipeline.longest_chunk)
        self._before = self._pipeline.batcher.usage.real_samples

    def detect(self, start: int, spans: Sequence[tuple[int, int]] = ()) -> Tensor:
        return torch.zeros(1 + len(spans), self._timestamps.start)

    def align(self, prompt: Any, text: Sequence[int], frames: int, confidences: bool) -> tuple[Tensor, Tensor]:
        affinity = np.zeros((len(text) + 1, frames), np.float32)
        affinity[np.arange(frames) * len(text) // frames, np.arange(frames)] = 1
        return torch.ones(len(text)), torch.from_numpy(affinity)

    def _resume(self, writing: Any, written: Written | None) -> None:
        request = next(writing, None) if written is None else _sent(writing, written)
        if request is not None:
            seconds = (self._pipeline.batcher.usage.real_samples - self._before) / self._pipeline.sampling_rate
            self._busy.append((writing, request, self._device.fetch_later([]), seconds))


def _sent(writing: Any, written: Written) -> Any:
    try:
        return writing.send(written)
    except StopIteration:
        return None
