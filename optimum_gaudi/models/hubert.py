"""HuBERT: wav2vec2 that returns no convolutional features, and may batch-normalise before its position convolution."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.hubert import modeling_hubert as stock

from ..ops.lengths import lengths_to_mask, zero_padding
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
        if self.batch_norm.training and lengths is not None:
            normed = self._normalize_real_frames(hidden_states, lengths)
        else:
            normed = self.batch_norm(hidden_states.transpose(1, 2)).transpose(1, 2)
        return super().forward(zero_padding(normed, lengths))

    def _normalize_real_frames(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        """Batch statistics, as in stock, but without the padding. A batch of filler leaves the running ones alone."""
        norm = self.batch_norm
        with full_precision(hidden.device):
            values, count = at_least_float32(hidden), lengths_to_mask(lengths, hidden.shape[1]).float().sum()
            mean = zero_padding(values, lengths).sum((0, 1)) / count.clamp(min=1)
            spread = zero_padding(values - mean, lengths).square().sum((0, 1))
            with torch.no_grad():
                momentum = torch.where(count > 1, norm.momentum, 0.0)
                norm.running_mean += momentum * (mean - norm.running_mean)
                norm.running_var += momentum * (spread / (count - 1).clamp(min=1) - norm.running_var)
                norm.num_batches_tracked += (count > 1).long()
            scale = norm.weight * torch.rsqrt(spread / count.clamp(min=1) + norm.eps)
            return ((values - mean) * scale + norm.bias).to(hidden.dtype)


PORT = family_port(stock, "Hubert", __name__, Model=_Backbone, PositionalConvEmbedding=_PositionalConvEmbedding)
