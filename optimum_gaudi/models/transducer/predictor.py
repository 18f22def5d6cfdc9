"""The predictor, an LSTM over the tokens so far. Its gates are written out: Gaudi has no kernel for them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.precision import at_least_float32, full_precision
from ...ops.transducer import cut_graph
from ..port import Ported

_TOKENS_PER_LAUNCH = 32


class Predictor(Ported):
    def forward(self, input_ids: Tensor, cache: Any = None) -> Tensor:
        """`[B, U, H]`, from a zero state. With a `cache` it is stock's, for stock's `generate`."""
        if cache is not None:
            return super().forward(input_ids, cache=cache)  # type: ignore[misc]
        with full_precision(input_ids.device):
            values = self.embedding(input_ids)
            for weight, recurrent_weight, bias, recurrent_bias in self.lstm.all_weights:
                inputs = _linear(values, weight, bias).unbind(1)
                outputs = [cell := inputs[0].new_zeros(len(values), self.lstm.hidden_size)]
                for number, each in enumerate(inputs, 1):
                    hidden, cell = _gated(each + _linear(outputs[-1], recurrent_weight, recurrent_bias), cell)
                    outputs.append(hidden if number % _TOKENS_PER_LAUNCH else cut_graph(hidden))
                values = torch.stack(outputs[1:], 1)
            return self._projected(values)

    def step(self, tokens: Tensor, memory: Tensor) -> Tensor:
        """The `memory` `[B, 2 * layers + 1, H]` after one more token: each layer's output and cell, then the result."""
        values, before, after = self.embedding(tokens), memory.unbind(1), list[Tensor]()
        for weight, recurrent_weight, bias, recurrent_bias in self.lstm.all_weights:
            hidden, cell = before[len(after) : len(after) + 2]
            after += _gated(_linear(values, weight, bias) + _linear(hidden, recurrent_weight, recurrent_bias), cell)
            values = after[-2]
        return torch.stack([*after, self._projected(values)], 1)

    def _projected(self, values: Tensor) -> Tensor:
        return at_least_float32(self.decoder_projector(values.to(self.embedding.weight.dtype)))


def _linear(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The cell sums up many steps, so it stays in fp32 whatever the weights are."""
    return at_least_float32(F.linear(values.to(weight.dtype), weight, bias))


def _gated(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The next output and cell."""
    admitting, keeping, candidate, showing = gates.chunk(4, -1)
    cell = keeping.sigmoid() * cell + admitting.sigmoid() * candidate.tanh()
    return showing.sigmoid() * cell.tanh(), cell
