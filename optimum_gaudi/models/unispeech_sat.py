"""UniSpeech-SAT: wav2vec2 under another name, apart from its pretraining head, which stays stock."""

from transformers.models.unispeech_sat import modeling_unispeech_sat as stock

from .wav2vec2.family import family_port

PORT = family_port(stock, "UniSpeechSat", __name__)
