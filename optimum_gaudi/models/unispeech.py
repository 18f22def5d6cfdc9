"""UniSpeech: wav2vec2 under another name, apart from its pretraining head, which stays stock."""

from transformers.models.unispeech import modeling_unispeech as stock

from .wav2vec2.family import family_port

PORT = family_port(stock, "UniSpeech", __name__)
