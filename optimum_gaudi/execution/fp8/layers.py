"""Heavy layers in FP8, with scales from measurements."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backends.fp8 import Fp8Kernels
from ...backends.kernels import AttentionKernel, Kernel
from ...errors import UsageError
from ..float_layers import FloatLayers
from .measurements import Layer, Measurements, weights_digest

# Neural Compressor's. Speech that calibration has not met may be four times as large.
_INPUT_HEADROOM, _WEIGHT_HEADROOM = 4, 2


def linear_kernel(kernels: Fp8Kernels, measured: Layer, weight: Tensor, aligned: bool = True) -> Kernel:
    scale, (of_input, of_weight) = kernels.generation.scale, measured.maxima
    return kernels.linear(
        weight.detach(), scale(of_input, _INPUT_HEADROOM, aligned), scale(of_weight, _WEIGHT_HEADROOM, aligned)
    )


def attention_kernel(kernels: Fp8Kernels, measured: Layer, aligned: bool = True) -> AttentionKernel:
    """A probability is at most 1, so it needs no measuring and no headroom."""
    scale = kernels.generation.scale
    return kernels.attention(
        [*(scale(each, _INPUT_HEADROOM, aligned) for each in measured.maxima), scale(1, 1, aligned)]
    )


class Fp8Layers(FloatLayers):
    precision = "float8"

    def __init__(
        self,
        model: nn.Module,
        kernels: Fp8Kernels,
        measurements: Measurements,
        names: Collection[str],
        aligned: bool,
        if_stale: str,
    ) -> None:
        """The layers in `names` run in FP8. `if_stale` is the error for a model with other weights."""
        self._model, self._kernels, self._measurements = model, kernels, measurements
        self._layers = {name: measurements.layers[name] for name in names}
        self._aligned, self._if_stale, self._made = aligned, if_stale, set[str]()
        self._check_weights()

    def swap_layer(self, name: str, layer: Any, gelu: bool, dtype: torch.dtype) -> nn.Module | None:
        if name not in self._layers:
            return super().swap_layer(name, layer, gelu, dtype)
        if name in self._made:  # It is asked for again when its weights have changed.
            self._check_weights()
        self._made.add(name)
        product = linear_kernel(self._kernels, self._layers[name], layer.weight, self._aligned)
        return _Linear(product, None if layer.bias is None else layer.bias.detach().to(dtype), gelu, dtype)

    def swap_attention(self, name: str) -> AttentionKernel | None:
        return attention_kernel(self._kernels, self._layers[name], self._aligned) if name in self._layers else None

    def describe(self) -> str:
        share, target = sum(layer.share for layer in self._layers.values()), self._kernels.target
        emulated = f", emulated for {target}, which shows its accuracy and is not fast"
        return f" for {share:.0%} of the arithmetic{emulated if self._kernels.is_emulated else ''}"

    def _check_weights(self) -> None:
        if weights_digest(self._model) != self._measurements.weights:
            raise UsageError(self._if_stale)
        self._made.clear()


class _Linear(nn.Module):
    def __init__(self, product: Kernel, bias: Tensor | None, gelu: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.product, self.bias, self.gelu, self.dtype = product, bias, gelu, dtype

    def forward(self, hidden: Tensor) -> Tensor:
        output = self.product(hidden.to(self.dtype))
        output = output if self.bias is None else output + self.bias
        return F.gelu(output) if self.gelu else output
