"""From `dtype`, `fp8_target` and QUANT_CONFIG to the layers that a model runs with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..backends import Backend
from ..checkpoints import Checkpoint
from ..checkpoints.identity import digest_of_all
from ..compat import attention_of
from ..errors import UsageError
from ..models.port import FUSED_SDPA
from .float_layers import FloatLayers
from .fp8.layers import Fp8Layers
from .fp8.measurements import ATTENTION, FILE, Measurements
from .fp8.quant_config import QuantConfig
from .int8_layers import Int8Layers
from .precisions import EIGHT_BITS, FLOATS, FP8_TARGETS, PRECISIONS

FLOATING_POINT = "floating point"


@dataclass(frozen=True)
class Precision:
    backend: Backend
    name: str
    """One of `PRECISIONS`, or "auto"."""
    fp8_target: str | None
    config: QuantConfig
    source: str
    """The checkpoint's name."""
    measurements: Measurements | None

    @classmethod
    def choose(
        cls, backend: Backend, dtype: str | torch.dtype | None, fp8_target: str | None, checkpoint: Checkpoint | None
    ) -> "Precision":
        """Refuses all that can be told without the weights."""
        name = str(dtype or "auto").removeprefix("torch.")
        name = "float8" if name == "float8_e4m3fn" else name
        if name not in ("auto", *PRECISIONS):
            raise UsageError(f"Unsupported dtype {name!r}. Choose {' or '.join(PRECISIONS)}.")
        if fp8_target not in (None, *FP8_TARGETS):
            raise UsageError(f"Unknown fp8_target {fp8_target!r}. Choose {' or '.join(FP8_TARGETS)}.")
        if (config := QuantConfig.from_environment()) is None:
            config = QuantConfig()
        elif name == "int8" or (name == "float32" and not config.measures):
            raise UsageError(f"QUANT_CONFIG asks for FP8, and the dtype is {name}. Drop one of them.")
        elif not config.measures:
            name = "float8"
        elif name == "float8":
            name = "auto"
        if fp8_target is not None and name != "float8" and not config.measures:
            raise UsageError("--fp8_target applies only to FP8. Add --dtype float8, or drop it.")
        if name == "int8":
            backend.check_int8()
        source, measurements = checkpoint.name if checkpoint else "This model", None
        if name == "float8":
            fp8_target = backend.fp8_kernels(fp8_target).target
            measurements = _measurements(config, checkpoint, source)
        return cls(backend, name, fp8_target, config, source, measurements)

    @property
    def weights(self) -> torch.dtype:
        """The dtype to load a model in."""
        if self.name in FLOATS:
            return getattr(torch, self.name)
        return torch.bfloat16 if self.backend.has_native_bf16() else torch.float32

    def identity(self) -> str:
        """For a job's journal. fp32 and bf16 count as one, as their texts differ by rounding alone."""
        if self.measurements is None:
            return self.name if self.name in EIGHT_BITS else FLOATING_POINT
        layers = [f"{name} {self.measurements.layers[name].maxima}" for name in self._fp8_layers(True)]
        return f"float8 for {self.fp8_target}, scales {digest_of_all([str(self.config.aligned), *layers])}"

    def layers_for(self, model: Any) -> FloatLayers:
        suitable = FLOATS if self.name in EIGHT_BITS else [self.name]
        if self.name != "auto" and str(model.dtype).removeprefix("torch.") not in suitable:
            raise UsageError(
                f"For {self.name} the model must be in {' or '.join(suitable)}, not {model.dtype}. Cast it first."
            )
        if self.measurements is None:
            return Int8Layers(model) if self.name == "int8" else FloatLayers()
        kernels = self.backend.fp8_kernels(self.fp8_target)
        avoids_fused = self.backend.kernels.has_fused_attention and attention_of(model.config) != FUSED_SDPA
        if not (names := self._fp8_layers(kernels.has_attention and not avoids_fused)):
            cause = "the allowlist and blocklist leave none that FP8 suits" if self.config.file else "FP8 suits none"
            raise UsageError(f"No layer of {self.source} would run in FP8, as {cause}. Run it in bfloat16.")
        stale = (
            f"{self.config.file or FILE} was measured on other weights than {self.source} has. {_remedy(self.config)}."
        )
        return Fp8Layers(model, kernels, self.measurements, names, self.config.aligned, stale)

    def _fp8_layers(self, with_attention: bool) -> list[str]:
        assert self.measurements is not None and self.fp8_target is not None
        return self.measurements.chosen(
            self.fp8_target, lambda name, kind: self.config.allows(name, kind) and (with_attention or kind != ATTENTION)
        )


def _measurements(config: QuantConfig, checkpoint: Checkpoint | None, source: str) -> Measurements:
    path: str | Path | None = config.file
    if config.file is None and checkpoint is not None:
        checkpoint.config()  # A wrong name is the likelier cause.
        path = checkpoint.locate(FILE)
    if path is None:
        raise UsageError(f"{source} is not calibrated for float8. {_remedy(config)}.")
    if not Path(path).exists():
        raise UsageError(
            f"There are no measurements in {path}, and Neural Compressor's are not read. {_remedy(config)}."
        )
    return Measurements.read(path, _remedy(config))


def _remedy(config: QuantConfig) -> str:
    if config.file is not None:
        return "Run this command with the mode MEASURE first"
    return "Run optimum-gaudi calibrate DATA --model MODEL --output DIR, and use DIR as the model"
