"""The predictor, an LSTM over the tokens so far. Its gates are written out: Gaudi has no kernel for them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.kernels import Kernel
from ...ops.precision import at_least_float32, full_precision
from ...ops.transducer import cut_graph
from ..port import Ported

_TOKENS_PER_LAUNCH = 32


class Joint(Ported):
    light_layers = ("head",)


class Predictor(Ported):
    light_layers = ("lstm", "decoder_projector")

    def forward(self, input_ids: Tensor, cache: Any = None) -> Tensor:
        """`[B, U, H]`, from a zero state. With a `cache` it is stock's, for stock's `generate`."""
        if cache is not None:
            return super().forward(input_ids, cache=cache)  # type: ignore[misc]
        with full_precision(input_ids.device):
            values = self.embedding(input_ids)
            for of_input, of_state in self._products():
                inputs = of_input(values).unbind(1)
                outputs = [cell := inputs[0].new_zeros(len(values), self.lstm.hidden_size)]
                for number, each in enumerate(inputs, 1):
                    hidden, cell = _gated(each + of_state(outputs[-1]), cell)
                    outputs.append(hidden if number % _TOKENS_PER_LAUNCH else cut_graph(hidden))
                values = torch.stack(outputs[1:], 1)
            return self._projected(values)

    def step(self, tokens: Tensor, memory: Tensor) -> Tensor:
        """The `memory` `[B, 2 * layers + 1, H]` after one more token: each layer's output and cell, then the result."""
        values, before, after = self.embedding(tokens), memory.unbind(1), list[Tensor]()
        for of_input, of_state in self._products():
            hidden, cell = before[len(after) : len(after) + 2]
            after += _gated(of_input(values) + of_state(hidden), cell)
            values = after[-2]
        return torch.stack([*after, self._projected(values)], 1)

    def _products(self) -> list[list[Kernel]]:
        """For each layer, with its input and with its state. Preparing for inference may have made faster ones."""
        weights = self.lstm.all_weights
        pairs = getattr(self.lstm, "products", None) or [
            [partial(F.linear, weight=each[side], bias=each[side + 2]) for side in (0, 1)] for each in weights
        ]
        return [[partial(_widened, product, weights[0][0].dtype) for product in pair] for pair in pairs]

    def _projected(self, values: Tensor) -> Tensor:
        return at_least_float32(self.decoder_projector(values.to(self.embedding.weight.dtype)))


def _widened(product: Kernel, dtype: torch.dtype, values: Tensor) -> Tensor:
    """The cell sums up many steps, so it stays in fp32 whatever the weights are."""
    return at_least_float32(product(values.to(dtype)))


def _gated(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The next output and cell."""
    admitting, keeping, candidate, showing = gates.chunk(4, -1)
    cell = keeping.sigmoid() * cell + admitting.sigmoid() * candidate.tanh()
    return showing.sigmoid() * cell.tanh(), cell
