"""data2vec-audio: wav2vec2 with a stack of position convolutions."""

from torch import Tensor
from transformers.models.data2vec import modeling_data2vec_audio as stock

from ..ops.lengths import zero_padding
from .port import Ported
from .wav2vec2.family import family_port


class _PositionalConvEmbedding(Ported):
    def forward(self, hidden_states: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Each convolution must find zeros past a clip's end, not only the first."""
        for layer in self.layers:
            hidden_states = layer(zero_padding(hidden_states, lengths).transpose(1, 2)).transpose(1, 2)
        return hidden_states


PORT = family_port(stock, "Data2VecAudio", __name__, PositionalConvEmbedding=_PositionalConvEmbedding)
