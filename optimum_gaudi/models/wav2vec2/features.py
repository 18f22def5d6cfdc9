"""The convolutional feature encoder. Tensors are `[B, C, T]` as in stock, but channels-last in memory."""

import torch
from torch import Tensor, nn

from ...backends import backend_of
from ...errors import UsageError
from ...ops.lengths import lengths_to_mask
from ...ops.norm import normalized_conv
from ..port import Ported


class Conv1d(nn.Conv1d):
    """An unpadded convolution in the layout that the device prefers."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return backend_of(input).conv1d(input, weight, bias, self.stride[0])


class GroupNormConvLayer(Ported):
    def forward(self, hidden_states: Tensor, lengths: Tensor | None = None) -> Tensor:
        """`[B, 1, N]` to `[B, C, T]`. Stock normalises over the padding too, which changes every frame."""
        conv, norm = self.conv, self.layer_norm
        if not isinstance(conv, nn.Conv1d):
            raise UsageError(
                f"The first convolution is fused with its group norm, so its {type(conv).__name__} wrapper "
                "would never run. Leave conv_layers.0 out of the wrapped modules."
            )
        # The convolution's bias cancels in the norm. It still gets its gradient of zero, which DDP waits for.
        shift = norm.bias if conv.bias is None else norm.bias + 0 * conv.bias
        normalized = normalized_conv(
            hidden_states[:, 0], lengths, conv.weight[:, 0], conv.stride[0], norm.weight, shift, norm.eps
        )
        return self.activation(normalized).transpose(1, 2)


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
        if isinstance(first, GroupNormConvLayer):
            hidden = first(hidden, lengths)
        else:
            hidden = first(hidden.to(first.conv.weight.dtype))
        for layer in rest:
            hidden = layer(hidden)
        return hidden

    def _feeds_a_checkpoint(self) -> bool:
        checkpointed = self.training and self.conv_layers[0].gradient_checkpointing
        return checkpointed and self._requires_grad and not torch.compiler.is_compiling()
