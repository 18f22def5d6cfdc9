"""One layer of an encoder, as a model that a runner can call."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ..errors import UsageError


class LayerFeatures(nn.Module):
    """Takes `head` apart. Layers count as in `hidden_states`, from 0 before the first; None is the model's output."""

    output_class = BaseModelOutput
    fixed_inputs: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, head: Any, layer: int | None) -> None:
        super().__init__()
        self.encoder, self.config, self.describe_kernels = head.base_model, head.config, head.describe_kernels
        self.input_names, count = (head.frontend.input_name, "attention_mask"), self.encoder.config.num_hidden_layers
        if layer is not None and not -count - 1 <= layer <= count:
            raise UsageError(f"--layer is {layer}, and the model has {count}. Choose from 0 to {count}.")
        self._layer = None if layer is None else layer % (count + 1)
        if self._layer is not None:
            self.encoder.end_after(self._layer)

    @property
    def device(self) -> torch.device:
        return self.encoder.device

    @property
    def dtype(self) -> torch.dtype:
        return self.encoder.dtype

    def forward(self, **inputs: Any) -> dict[str, Tensor]:
        output = self.encoder(**inputs, output_hidden_states=self._layer is not None)
        states = output.last_hidden_state if self._layer is None else output.hidden_states[self._layer]
        return {"last_hidden_state": states}
