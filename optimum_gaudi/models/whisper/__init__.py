"""Whisper, with masks that come from the cache's positions and a decoder of one fixed shape."""

from transformers.models.whisper import modeling_whisper as stock

from ..port import build_port
from . import layers, model, stacks
from .frontend import MelWindowFrontend

PORT = build_port(
    {
        stock.WhisperForConditionalGeneration: model.ForConditionalGeneration,
        stock.WhisperModel: model.Model,
        stock.WhisperEncoder: stacks.Encoder,
        stock.WhisperDecoder: stacks.Decoder,
        stock.WhisperEncoderLayer: layers.EncoderLayer,
        stock.WhisperDecoderLayer: layers.DecoderLayer,
        stock.WhisperAttention: layers.Attention,
    },
    MelWindowFrontend,
    __name__,
    # optimum-habana's Whisper works only with its own `generate`, which it puts in place for every model.
    is_taken=lambda: not stock.WhisperModel.__module__.startswith("transformers."),
)
