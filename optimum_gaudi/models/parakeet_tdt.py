"""Parakeet TDT: the encoder of Parakeet CTC, and a transducer that also predicts how long each token lasts."""

from typing import Any, ClassVar

from torch import nn
from transformers.models.parakeet import modeling_parakeet as stock

from . import parakeet
from .port import build_port
from .transducer.head import TransducerHead
from .transducer.predictor import Joint, Predictor


def _stock(part: str) -> Any:
    """Before RNN-T came, the shared parts were named after TDT."""
    return getattr(stock, f"ParakeetRNNT{part}", None) or getattr(stock, f"ParakeetTDT{part}")


class TdtFrontend(parakeet.ParakeetFrontend):
    decoder_type: ClassVar[str] = "tdt"

    def processor(self, tokenizer: Any) -> Any:
        """Unless it is told, it may take the model for CTC, and merge the tokens that repeat."""
        if hasattr(processor := super().processor(tokenizer), "decoder_type"):
            processor.decoder_type = self.decoder_type
        return processor


class ParakeetTransducer(parakeet.ParakeetHead, TransducerHead):
    output_class = _stock("Output")
    light_layers = ("encoder_projector",)

    def layers_with_few_rows(self) -> list[nn.Module]:
        """A clip has 12.5 frames a second."""
        return list(self.modules())


PORT = build_port(
    {stock.ParakeetForTDT: ParakeetTransducer, _stock("Decoder"): Predictor, stock.ParakeetTDTJointNetwork: Joint},
    TdtFrontend,
    __name__,
    beside=parakeet.PORT,
)
