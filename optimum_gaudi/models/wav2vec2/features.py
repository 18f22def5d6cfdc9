"""The convolutional feature encoder. Tensors are `[B, C, T]` as in stock, but channels-last in memory."""

import math

import torch
from torch import Tensor, nn

from ...backends import backend_of
from ...backends.layers import is_gelu, is_hooked
from ...compat import is_trainable
from ...errors import UsageError
from ...ops.lengths import lengths_to_mask, receptive_field
from ...ops.norm import normalized_conv_factors
from ..one_channel import OneChannelGuard
from ..port import Ported


class _Unpadded(nn.Conv1d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return backend_of(input).kernels.conv1d(input, weight, bias, self.stride[0])


class Conv1d(OneChannelGuard, _Unpadded):
    """An unpadded convolution in the layout that the device prefers."""


class GroupNormConvLayer(Ported):
    def forward(self, hidden_states: Tensor, lengths: Tensor | None = None) -> Tensor:
        """`[B, 1, N]` to `[B, C, T]`. Stock normalises over the padding too, which changes every frame."""
        return self.finish(*self.factors(hidden_states, lengths))

    def finish(self, windows: Tensor, filters: Tensor) -> Tensor:
        fused = backend_of(windows).kernels.gelu_of_product(windows, filters) if is_gelu(self.activation) else None
        return (self.activation(torch.bmm(windows, filters)) if fused is None else fused).transpose(1, 2)

    def factors(self, hidden_states: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        conv, norm = self.conv, self.layer_norm
        if not isinstance(conv, nn.Conv1d):
            raise UsageError(
                f"The first convolution is fused with its group norm, so its {type(conv).__name__} wrapper "
                "would never run. Leave conv_layers.0 out of the wrapped modules."
            )
        # The convolution's bias cancels in the norm. It still gets its gradient of zero, which DDP waits for.
        shift = norm.bias if conv.bias is None else norm.bias + 0 * conv.bias
        return normalized_conv_factors(
            hidden_states[:, 0], lengths, conv.weight[:, 0], conv.stride[0], norm.weight, shift, norm.eps
        )


class NoLayerNormConvLayer(Ported):
    heavy_layers = (("conv", "activation"),)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.activation(self.conv(hidden_states))


class LayerNormConvLayer(Ported):
    heavy_layers = (("conv", None),)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.activation(self.layer_norm(self.conv(hidden_states).transpose(1, 2))).transpose(1, 2)


class FeatureEncoder(Ported):
    def adopt_children(self) -> None:
        for module in self.modules():
            if type(module) is nn.Conv1d:
                module.__class__ = Conv1d

    def forward(self, input_values: Tensor, lengths: Tensor | None = None) -> Tensor:
        """`[B, N]` to `[B, C, T]`. With `lengths`, a clip's frames do not depend on what follows it."""
        if lengths is not None:
            input_values = torch.where(lengths_to_mask(lengths, input_values.shape[1]), input_values, 0.0)
        hidden = input_values[:, None]
        if self._feeds_a_checkpoint() and not hidden.requires_grad:
            # Reentrant checkpointing gives a layer's weights no gradient unless an input needs one.
            hidden = hidden.detach().requires_grad_()

        first, *rest = self.conv_layers
        if frames := self._frames_per_piece(hidden):
            return self._in_pieces(hidden, lengths, frames)
        if isinstance(first, GroupNormConvLayer):
            hidden = first(hidden, lengths)
        else:
            hidden = first(hidden.to(first.conv.weight.dtype))
        for layer in rest:
            hidden = layer(hidden)
        return hidden

    def _frames_per_piece(self, hidden: Tensor) -> int | None:
        """None where it must go in one piece."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return None
        if not all(isinstance(layer.conv, nn.Conv1d) for layer in self.conv_layers):
            return None
        frames = backend_of(hidden).kernels.frames_per_pass(self.conv_layers[0].conv.weight.dtype)
        learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (hidden, *self.parameters()))
        return None if learns or any(map(is_hooked, self.conv_layers.modules())) else frames

    def _in_pieces(self, hidden: Tensor, lengths: Tensor | None, frames: int) -> Tensor:
        """The same result. After the norm's statistics, each frame depends on its own 400 samples alone."""
        first, *rest = self.conv_layers
        factors = first.factors(hidden, lengths) if isinstance(first, GroupNormConvLayer) else None
        source = hidden[:, 0, :, None].to(first.conv.weight.dtype) if factors is None else factors[0]
        convs = [layer.conv for layer in (self.conv_layers if factors is None else rest)]
        kernels, strides = [conv.kernel_size[0] for conv in convs], [conv.stride[0] for conv in convs]
        field, hop = receptive_field(kernels, strides), math.prod(strides)
        total = (source.shape[1] - field) // hop + 1
        rows = max(frames // total, 1)

        def piece(row: int, start: int) -> Tensor:
            part = source[row : row + rows, start * hop : (start + frames - 1) * hop + field]
            part = first(part.transpose(1, 2)) if factors is None else first.finish(part, factors[1][row : row + rows])
            for layer in rest:
                part = layer(part)
            return part.transpose(1, 2)

        starts = range(0, total, frames)
        groups = [torch.cat([piece(row, start) for start in starts], dim=1) for row in range(0, len(source), rows)]
        return torch.cat(groups).transpose(1, 2)

    def _feeds_a_checkpoint(self) -> bool:
        checkpointed = self.training and self.conv_layers[0].gradient_checkpointing
        return checkpointed and is_trainable(self) and not torch.compiler.is_compiling()
