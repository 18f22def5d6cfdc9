"""What calibration found, the choice of layers that follows from it, and its file."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import nn

from ...errors import UsageError, first_line
from ..precisions import FP8_TARGETS

FILE = "fp8_measurements.json"
LINEAR, ATTENTION = "Linear", "ModuleFusedSDPA"
"""The kinds of layer, under the names that QUANT_CONFIG has for them."""
_FORMAT = 1
HARM_BUDGET = 0.45
"""The most that the `harm` of all layers in FP8 may add up to."""
# Whatever the budget, no layer is worth so large a part of all the harm, if its part of the work is so much smaller.
_LARGEST_PART, _DISPROPORTION = 1 / 3, 10
# Rounding gives about 0.04. Far beyond that a layer saturates, and `harm`, a first-order estimate, does not hold.
_LARGEST_ERROR = 0.25


@dataclass
class Layer:
    kind: str
    maxima: list[float]
    """The largest magnitudes of its input and its weight, or of its query, key and value."""
    share: float
    """Of the model's arithmetic."""
    error: dict[str, float] = field(default_factory=dict)
    """For each target, of its output in FP8, relative to that output."""
    harm: dict[str, float] = field(default_factory=dict)
    """For each target, how far it alone moves the model's predictions: their KL divergence over their entropy."""


@dataclass
class Measurements:
    weights: str
    """`weights_digest` of the model that was measured."""
    audio_seconds: float
    layers: dict[str, Layer]

    def chosen(self, target: str, allows: Callable[[str, str], bool] = lambda name, kind: True) -> list[str]:
        """The layers to run in FP8: as much arithmetic as the budget buys."""
        allowed = {name: layer for name, layer in self.layers.items() if allows(name, layer.kind)}
        chosen, spent, total = set(), 0.0, sum(layer.harm[target] for layer in self.layers.values())
        for name, layer in sorted(allowed.items(), key=lambda item: item[1].harm[target] / item[1].share):
            is_fair = layer.harm[target] <= total * max(_LARGEST_PART, _DISPROPORTION * layer.share)
            if is_fair and layer.error[target] <= _LARGEST_ERROR and spent + layer.harm[target] <= HARM_BUDGET:
                chosen.add(name)
                spent += layer.harm[target]
        return [name for name in allowed if name in chosen]

    def as_json(self) -> bytes:
        return json.dumps({"format": _FORMAT} | asdict(self), indent=1).encode() + b"\n"

    @classmethod
    def read(cls, path: str | Path, remedy: str) -> "Measurements":
        try:
            fields = json.loads(Path(path).read_bytes())
            if fields.pop("format") > _FORMAT:
                raise UsageError(f"{path} was written by a newer release of optimum_gaudi. Upgrade the package.")
            found = cls(**fields | {"layers": {name: Layer(**each) for name, each in fields["layers"].items()}})
            if (name := found.first_unusable()) is not None:
                raise ValueError(f"the figures of {name} are out of range")
        except UsageError:
            raise
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(f"Cannot read the measurements in {path} ({first_line(error)}). {remedy}.") from error
        return found

    def first_unusable(self) -> str | None:
        for name, layer in self.layers.items():
            figures = [*layer.maxima, *(each[target] for each in (layer.error, layer.harm) for target in FP8_TARGETS)]
            is_whole = len(layer.maxima) == {LINEAR: 2, ATTENTION: 3}[layer.kind] and 0 < layer.share <= 1
            if not (is_whole and all(0 <= figure < math.inf for figure in figures)):
                return name
        return None


def weights_digest(model: nn.Module) -> str:
    """Of the values in bf16, so that it is the same in every file format, on every device and in either dtype."""
    digest = hashlib.sha256()
    for name, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
        if not name.endswith("masked_spec_embed"):  # Unused in inference, and drawn anew where a checkpoint lacks it.
            digest.update(parameter.detach().cpu().bfloat16().contiguous().view(torch.int16).numpy().data)
    return digest.hexdigest()[:32]
