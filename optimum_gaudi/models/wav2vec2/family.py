"""Building the port of a wav2vec2-like model from the shared parts."""

from types import ModuleType

from ..frontend import Frontend
from ..port import Port, Ported, build_port
from . import backbone, classification, ctc, encoder, features, layers, xvector
from .geometry import WaveformFrontend

# By the name of the stock class, without the model's prefix.
_PARTS: dict[str, type[Ported]] = {
    "Model": backbone.Backbone,
    "ForCTC": ctc.ForCTC,
    "ForSequenceClassification": classification.ForSequenceClassification,
    "ForAudioFrameClassification": classification.ForAudioFrameClassification,
    "ForXVector": xvector.ForXVector,
    "TDNNLayer": xvector.TDNNLayer,
    "AMSoftmaxLoss": xvector.AMSoftmaxLoss,
    "FeatureEncoder": features.FeatureEncoder,
    "GroupNormConvLayer": features.GroupNormConvLayer,
    "NoLayerNormConvLayer": features.NoLayerNormConvLayer,
    "LayerNormConvLayer": features.LayerNormConvLayer,
    "PositionalConvEmbedding": encoder.PositionalConvEmbedding,
    "Encoder": encoder.Encoder,
    "EncoderStableLayerNorm": encoder.EncoderStableLayerNorm,
    "Adapter": encoder.Adapter,
    "AdapterLayer": encoder.AdapterLayer,
    "EncoderLayer": layers.EncoderLayer,
    "EncoderLayerStableLayerNorm": layers.EncoderLayerStableLayerNorm,
    "FeedForward": layers.FeedForward,
    "Attention": layers.Attention,
}


def family_port(
    stock: ModuleType,
    prefix: str,
    home: str,
    frontend: type[Frontend] = WaveformFrontend,
    /,
    **differences: type[Ported],
) -> Port:
    """Replaces each part that the `stock` modeling file has. `home` is the name of the calling module."""
    found = {}
    for name, part in (_PARTS | differences).items():
        if stock_class := getattr(stock, prefix + name, None) or getattr(stock, name, None):
            found[stock_class] = part
    return build_port(found, frontend, home)
