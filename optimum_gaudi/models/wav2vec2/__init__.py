"""wav2vec2, exact under padding and free of host reads. Its parts also serve the rest of the family."""

from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

from .family import family_port
from .pretraining import ForPreTraining, GumbelVectorQuantizer

PORT = family_port(
    stock,
    "Wav2Vec2",
    __name__,
    ForPreTraining=ForPreTraining,
    GumbelVectorQuantizer=GumbelVectorQuantizer,
)
