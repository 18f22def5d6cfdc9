"""HuBERT: wav2vec2 that returns no convolutional features, and may batch-normalise before its position convolution."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.hubert import modeling_hubert as stock

from ..ops.lengths import zero_padding
from ..ops.precision import at_least_float32, full_precision
from .wav2vec2 import backbone, encoder
from .wav2vec2.family import family_port


class _Backbone(backbone.Backbone):
    def _project(self, features: Tensor) -> tuple[Tensor, None]:
        return self.feature_projection(features), None

    def _output(self, extract_features: Tensor | None, **fields: Any) -> BaseModelOutput:
        return BaseModelOutput(**fields)


class _PositionalConvEmbedding(encoder.PositionalConvEmbedding):
    def forward(self, hidden_states: Tensor, lengths: Tensor | None = None) -> Tensor:
        if self.batch_norm is None:
            return super().forward(hidden_states)
        # Spelled out: Gaudi's kernel takes only fp32 parameters, and any kernel would count the padding.
        norm = self.batch_norm
        with full_precision(hidden_states.device):
            values = at_least_float32(hidden_states)
            mean, variance = (
                self._statistics(values, lengths) if norm.training else (norm.running_mean, norm.running_var)
            )
            normed = (values - mean) * (norm.weight * torch.rsqrt(at_least_float32(variance) + norm.eps)) + norm.bias
        return super().forward(zero_padding(normed.to(hidden_states.dtype), lengths))

    def _statistics(self, values: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """The mean and variance of the batch's real frames. A batch of filler leaves the running ones alone."""
        norm, count = self.batch_norm, zero_padding(torch.ones_like(values[..., :1]), lengths).sum()
        mean = zero_padding(values, lengths).sum((0, 1)) / count.clamp(min=1)
        spread = zero_padding(values - mean, lengths).square().sum((0, 1))
        with torch.no_grad():
            momentum = torch.where(count > 1, norm.momentum, 0.0)
            norm.running_mean += momentum * (mean - norm.running_mean)
            norm.running_var += momentum * (spread / (count - 1).clamp(min=1) - norm.running_var)
            norm.num_batches_tracked += (count > 1).long()
        return mean, spread / count.clamp(min=1)


PORT = family_port(stock, "Hubert", __name__, Model=_Backbone, PositionalConvEmbedding=_PositionalConvEmbedding)
