"""Heavy layers in int8 on a CPU. Each frame brings its own scale, so nothing is calibrated."""

import weakref
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.cpu import int8
from ..backends.cpu.frames import windows
from ..models.port import StaticHead, ported_modules
from .float_layers import FloatLayers, shallow_copy
from .preparation import heavy_layers

_LEAST_OF_GELU, _LEAST_GAIN = -0.17, 0.01
_WINDOWS_PER_PASS = 1024


class Int8Layers(FloatLayers):
    """An activation's output stays in fp32 for the next layer, its only reader, which rounds a GELU's in place."""

    precision = "int8"
    magnifies_rounding = True

    def __init__(self, model: Any) -> None:
        self._largest_pair = int8.largest_pair() or 0
        few = model.layers_with_few_rows() if isinstance(model, StaticHead) else []
        self._few_rows = weakref.WeakSet[nn.Module](few if few and int8.prefers_fbgemm() else ())
        activated = (getattr(x, name) for x in ported_modules(model) for name, after in x.heavy_layers if after)
        self._activated = weakref.WeakSet[nn.Module](activated)
        first = takewhile(lambda pair: isinstance(pair[1], nn.Conv1d), heavy_layers(model))
        self._last_convolution = next((name for name, each in reversed([*first]) if _is_matmul(each)), "")
        """Of those at the model's input."""
        self._latest: tuple[Callable[[], Tensor | None], int8.Frames | None] = (lambda: None, None)
        """The tensor that was last quantised, as query, key and value share it; or with None, a GELU's output."""
        self._buffers: dict[str, Tensor] = {}

    def swap_layer(self, name: str, layer: Any, gelu: bool, dtype: torch.dtype) -> nn.Module | None:
        swapped = shallow_copy(layer)
        if isinstance(layer, nn.Linear):
            swapped.forward = self._linear(layer, gelu, torch.float32 if layer in self._activated else dtype)
        elif layer.kernel_size == layer.stride == (1,) and not gelu and _is_matmul(layer):
            multiply = self._linear(layer, gelu, dtype)
            swapped.forward = lambda hidden: multiply(hidden.mT).mT
        elif _is_matmul(layer):
            stays_wide = gelu and name != self._last_convolution
            swapped.forward = self._convolution(layer, gelu, torch.float32 if stays_wide else dtype)
        else:
            return super().swap_layer(name, layer, gelu, dtype)
        return swapped

    def _linear(self, layer: Any, gelu: bool, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        if gelu:
            return self._expanding(layer)
        weights = int8.Weights(layer.weight.flatten(1), layer.bias, self._largest_pair, layer in self._few_rows)
        return lambda hidden: weights.times(self._frames(hidden)).to(dtype)

    def _expanding(self, layer: Any) -> Callable[[Tensor], Tensor]:
        """A few channels of its input are huge, and it has learned small weights for those. Each side gives way.

        Those channels then no longer set the step of all the others. Scaling takes the place of a copy, so it is free.
        """
        norms = torch.linalg.vector_norm(layer.weight, dim=0, dtype=torch.float32)
        gains = (norms / norms.mean().clamp(min=1e-30)).sqrt_().clamp_(min=_LEAST_GAIN)
        weights = int8.Weights(layer.weight / gains, layer.bias, self._largest_pair, layer in self._few_rows)

        def multiply(hidden: Tensor) -> Tensor:
            rows = torch.mul(hidden, gains, out=hidden.new_empty(hidden.shape, dtype=torch.float32))
            output = weights.times(int8.symmetric(rows, rows))
            self._latest = weakref.ref(output), None
            return torch.ops.aten.gelu_.default(output)

        return multiply

    def _frames(self, hidden: Tensor) -> int8.Frames:
        source, frames = self._latest
        if source() is not hidden:
            rows = hidden.float().contiguous()
            frames = int8.symmetric(rows, torch.empty_like(rows) if rows is hidden else rows)
            self._latest = weakref.ref(hidden), frames
        return frames or int8.asymmetric(hidden, _LEAST_OF_GELU, hidden.amax(-1, True), hidden)

    def _convolution(self, layer: Any, gelu: bool, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        weights = int8.Weights(layer.weight.mT.flatten(1), layer.bias, self._largest_pair)
        taps, stride = layer.kernel_size[0], layer.stride[0]

        def product(hidden: Tensor) -> Tensor:
            if hidden.dtype != torch.float32:
                hidden = self._scratch("frames", hidden.mT.shape).mT.copy_(hidden)
            least = hidden.mT.amin(2).unfold(1, taps, stride).amin(2, True).clamp_(max=0)
            most = hidden.mT.amax(2).unfold(1, taps, stride).amax(2, True)
            rows = windows(hidden, taps, stride)
            return weights.times(int8.asymmetric(rows, least, most, self._scratch("windows", rows.shape)))

        def convolve(hidden: Tensor) -> Tensor:
            count = (hidden.shape[2] - taps) // stride + 1
            output = hidden.new_empty(len(hidden), count, layer.out_channels, dtype=torch.float32)
            size = -(-count // max(round(len(hidden) * count / _WINDOWS_PER_PASS), 1))
            for first in range(0, count, size):
                part = product(hidden[:, :, first * stride : (first + size - 1) * stride + taps])
                target = output[:, first : first + size]
                if gelu and target.is_contiguous():  # torch's kernel ignores the strides of `out`.
                    torch.ops.aten.gelu.out(part, out=target)
                else:
                    target.copy_(torch.nn.functional.gelu(part) if gelu else part)
            return output.to(dtype).mT

        return convolve

    def _scratch(self, name: str, shape: torch.Size) -> Tensor:
        """The allocator would hand blocks this large back to the system, and page them in again each time."""
        if name not in self._buffers or len(self._buffers[name]) < shape.numel():
            with torch.inference_mode(False):
                self._buffers[name] = torch.empty(shape.numel(), dtype=torch.float32, device="cpu")
        return self._buffers[name][: shape.numel()].view(shape)


def _is_matmul(layer: Any) -> bool:
    """Whether it is a convolution that is one product with its windows. A waveform needs more than 8 bits."""
    return isinstance(layer, nn.Conv1d) and (layer.groups, layer.padding) == (1, (0,)) and layer.in_channels > 1
