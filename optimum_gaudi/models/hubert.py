"""HuBERT: wav2vec2 that returns no convolutional features, and may batch-normalise before its position convolution."""

from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.hubert import modeling_hubert as stock

from ..ops.lengths import zero_padding
from .batch_norm import batch_norm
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
        return super().forward(zero_padding(batch_norm(self.batch_norm, hidden_states, lengths), lengths))


PORT = family_port(stock, "Hubert", __name__, Model=_Backbone, PositionalConvEmbedding=_PositionalConvEmbedding)
