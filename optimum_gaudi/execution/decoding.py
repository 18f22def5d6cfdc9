"""The loop around a decoder's step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import backend_of
from .plan import ExecutionPlan
from .runner import Runner

STEPS_PER_READ = 8


class GreedyDecoder:
    """Drives the `decoding_state` of the runner's model."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.steps, self.reads = runner, 0, 0

    @classmethod
    def default_for(cls, model: Any) -> "GreedyDecoder":
        return cls(Runner(model, ExecutionPlan.best_for(backend_of(next(model.parameters())), training=False)))

    def serves(self, model: Any) -> bool:
        return self.runner.model is model and self.runner.backend.device.type == model.device.type

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model makes its own.

    @torch.no_grad()
    def __call__(
        self, features: Tensor, prompts: Sequence[Sequence[int]], limit: int, timestamps: bool, filler: Sequence[bool]
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Each row's prompt with its language filled in, and its tokens before the end: `limit` in all, at most."""
        with self.runner.exclusive():
            return self._decode(features, prompts, limit, timestamps, filler)

    def _decode(
        self, features: Tensor, prompts: Sequence[Sequence[int]], limit: int, timestamps: bool, filler: Sequence[bool]
    ) -> tuple[list[list[int]], list[list[int]]]:
        runner, rows, kind = self.runner, len(features), self.runner.backend.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        model = runner.prepare(autocast)
        state, encode, step = runner.stateful(
            (rows, autocast), lambda: model.decoding_state(model, rows, autocast), "encode", "step"
        )
        state.model, limit = model, min(limit, len(state.columns))
        state.start(prompts, timestamps, filler)
        # A copy, as a later replay overwrites the tensor that was captured.
        encode(features.to(model.device, model.dtype, copy=True, memory_format=torch.contiguous_format))
        for length in range(1, limit):
            if not runner.plan.is_static:
                state.memory.width = length
            all_ended = step()
            runner.backend.mark_step()
            self.steps += 1
            if length % STEPS_PER_READ == 0:
                self.reads += 1
                if all_ended.item():
                    break
        self.reads += 1
        given, texts = state.read(len(prompts[0]), limit)
        return given, [[] if skipped else text for text, skipped in zip(texts, filler, strict=True)]
