"""wav2vec2-conformer: wav2vec2's feature encoder and heads around conformer blocks."""

from dataclasses import dataclass

from transformers.models.wav2vec2_conformer import modeling_wav2vec2_conformer as stock

from .conformer import block
from .port import Ported
from .wav2vec2 import pretraining
from .wav2vec2.family import family_port


class _Encoder(block.Encoder):
    norm_comes_last = True
    has_idle_parameters = True  # It carries a position convolution that it never calls.


@dataclass
class _PreTrainingOutput(pretraining.PreTrainingOutput, stock.Wav2Vec2ConformerForPreTrainingOutput):
    pass


class _ForPreTraining(pretraining.ForPreTraining):
    output_class = _PreTrainingOutput


_PARTS = block.PARTS | {
    "Encoder": _Encoder,
    "PositionalConvEmbedding": Ported,
    "ForPreTraining": _ForPreTraining,
    "GumbelVectorQuantizer": pretraining.GumbelVectorQuantizer,
}
PORT = family_port(stock, "Wav2Vec2Conformer", __name__, **_PARTS)
