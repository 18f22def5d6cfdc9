"""Parakeet RNNT: as TDT, but only a blank moves on, and by one frame."""

from transformers.models.parakeet import modeling_parakeet as stock

from . import parakeet_tdt as tdt
from .port import build_port
from .transducer.predictor import Joint


class _Frontend(tdt.TdtFrontend):
    decoder_type = "rnnt"


PORT = build_port(
    {stock.ParakeetForRNNT: tdt.ParakeetTransducer, stock.ParakeetRNNTJointNetwork: Joint},
    _Frontend,
    __name__,
    beside=tdt.PORT,
)
