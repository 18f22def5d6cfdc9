"""The table of precisions for inference. It imports no torch, as `--help` lists it."""

from typing import NamedTuple


class Precision(NamedTuple):
    weights: str
    """The dtype that the model's own weights have."""
    layers: str
    """The module whose `swap_layer` gives a heavy layer's form for inference."""


PRECISIONS = {
    "float32": Precision("float32", ".float_layers"),
    "bfloat16": Precision("bfloat16", ".float_layers"),
}
