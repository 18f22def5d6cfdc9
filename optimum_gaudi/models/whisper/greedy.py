"""Batched greedy decoding as two graphs: one that encodes, and one that adds a token."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import backend_of
from ...ops.precision import full_precision
from .cache import FixedMemory
from .prompts import DETECT
from .rules import Rules, end_token

STEPS_PER_READ = 8


class _State:
    """One batch size's buffers. The graphs take nothing from the host: they read and advance these in place."""

    def __init__(self, model: Any, rows: int, autocast: torch.dtype | None) -> None:
        device, length = model.device, model.config.max_target_positions
        self.model, self.autocast = model, autocast
        self.memory = FixedMemory(model.config, rows, autocast or model.dtype, device)
        self.rules = Rules(model.config.vocab_size, device)
        self.columns = torch.arange(length, dtype=torch.int32, device=device)
        self.tokens, self.written = (torch.zeros(rows, length, dtype=torch.int32, device=device) for _ in range(2))
        self.finished = torch.zeros(rows, dtype=torch.bool, device=device)
        self.prompt_length = torch.zeros(1, dtype=torch.int32, device=device)

    def encode(self, features: Tensor) -> Tensor:
        with self._precision():
            heard = self.model.model.encoder(features, return_dict=True).last_hidden_state
            for index, layer in enumerate(self.model.model.decoder.layers):
                self.memory.restart(index, layer.encoder_attn.keys_and_values(heard))
        self.memory.positions.zero_()
        self.written.fill_(-1)
        return self.finished.all()

    def step(self) -> Tensor:
        """Feed each row its latest token and write the next, be it the prompt's. Returns whether all have ended."""
        position = self.memory.positions
        with self._precision():
            latest = self.tokens.index_select(1, position).long()
            hidden = self.model.model.decoder(latest, cache=self.memory, use_cache=False, return_dict=True)
            (logits,) = backend_of(latest).linear(hidden.last_hidden_state[:, 0], [self.model.proj_out])
        with full_precision(logits.device):
            logits, count = logits.float(), position.int() + 1 - self.prompt_length
            end, padding = self.rules.end_and_padding
            given = self.tokens.index_select(1, position + 1)[:, 0]
            prompted = torch.where(given == DETECT, self.rules.language(logits), given)
            chosen = torch.where(self.finished, padding, self.rules.next_token(logits, self.written, count))
            token = torch.where(count < 0, prompted, chosen)[:, None]
            self.tokens.copy_(torch.where(self.columns == position.int() + 1, token, self.tokens))
            self.written.copy_(torch.cat([self.written[:, 1:], torch.where(count < 0, -1, token)], dim=1))
            self.finished.copy_(self.finished | ((chosen == end) & (count >= 0)))
            position.add_(1)
            return self.finished.all()

    def _precision(self) -> Any:
        return torch.autocast(
            self.model.device.type, self.autocast or torch.bfloat16, enabled=self.autocast is not None
        )


class _Call(nn.Module):
    """What the bridge wraps."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
        return self.function(*inputs)


class GreedyDecoder:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.graphs: bool | None = None
        """Whether to capture or compile. By default, only where the device needs static shapes."""
        self.steps = self.reads = 0
        self._made_for: object = None
        self._kept: dict[Any, Any] = {}
        self._runs: dict[int, tuple[_State, Callable[..., Tensor], Callable[..., Tensor]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model makes its own.

    @torch.no_grad()
    def __call__(
        self,
        features: Tensor,
        prompts: Sequence[Sequence[int]],
        max_length: int,
        timestamps: bool,
        filler: Sequence[bool],
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Each row's prompt with its language filled in, and its tokens before the end. Prompts are equally long."""
        config, backend = self.model.generation_config, backend_of(self.model.proj_out.weight)
        state, encode, step = self._run_for(len(features))
        begin, max_length = len(prompts[0]), min(max_length, len(state.columns))
        tokens = torch.full(state.tokens.shape, end_token(config), dtype=torch.int32)
        tokens[:, :begin] = torch.tensor(prompts)
        state.rules.load(config, timestamps)
        state.tokens.copy_(tokens)
        state.finished.copy_(torch.tensor(filler))
        state.prompt_length.copy_(torch.tensor([begin], dtype=torch.int32))

        with backend.keeping(self._kept):
            # A copy, as a later replay overwrites the tensor that was captured.
            encode(
                (features.to(self.model.device, self.model.dtype, copy=True, memory_format=torch.contiguous_format),)
            )
            for length in range(1, max_length):
                if not (backend.needs_static_shapes or self.graphs):
                    state.memory.width = length
                all_ended = step(())
                backend.mark_step()
                self.steps += 1
                if length % STEPS_PER_READ == 0:
                    self.reads += 1
                    if all_ended.item():
                        break
        self.reads += 1
        rows = state.tokens.tolist()
        texts = [list(takewhile(end_token(config).__ne__, row[begin:max_length])) for row in rows]
        return [row[:begin] for row in rows], [
            [] if skipped else text for text, skipped in zip(texts, filler, strict=True)
        ]

    def _run_for(self, rows: int) -> tuple[_State, Callable[..., Tensor], Callable[..., Tensor]]:
        model, kind = self.model, self.model.device.type
        backend = backend_of(model.proj_out.weight)
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        graphs = backend.needs_static_shapes if self.graphs is None else self.graphs
        made_for = (autocast, graphs, model.device, [backend.identity(p) for p in model.parameters()])
        if made_for != self._made_for or (rows not in self._runs and not (backend.needs_static_shapes or graphs)):
            self._made_for, self._runs = made_for, {}
        if rows not in self._runs:
            with torch.inference_mode(False):  # Or a later call outside that mode could not update the buffers.
                state = _State(model, rows, autocast)
            calls: list[Any] = [_Call(state.encode), _Call(state.step)]
            if graphs and backend.needs_static_shapes and not backend.lazy:
                calls = [backend.compiled(call) for call in calls]
            elif graphs:
                calls = [backend.inference_graphs(call, 1, False) for call in calls]
            self._runs[rows] = (state, calls[0], calls[1])
        return self._runs[rows]
