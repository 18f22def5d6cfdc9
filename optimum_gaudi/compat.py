"""Every difference between the supported transformers releases that the package has to know."""

import os
from dataclasses import fields
from functools import cache
from typing import Any

import transformers
from packaging.version import Version
from torch import nn
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2PreTrainedModel

from .log import logger

NEWEST_TESTED = (5, 27)

STOCK_ARGUMENT_DEFAULTS: dict[str, Any] = {
    field.name: field.default for field in fields(transformers.TrainingArguments)
}

# Releases that collect hidden states with hooks report the last layer's output. Earlier ones report
# it after the stable encoder's final norm.
LAST_HIDDEN_STATE_IS_NORMED = not getattr(Wav2Vec2PreTrainedModel, "_can_record_outputs", None)


def drop_hub_kernels(model: nn.Module) -> None:
    """Undo recent releases' default of Hub kernels, under which `model.train()` raises on a Gaudi card."""
    for module in model.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False  # type: ignore[assignment]


@cache
def warn_if_untested() -> None:
    if Version(transformers.__version__).release[:2] > NEWEST_TESTED:
        logger.warning(
            "transformers %s is newer than %d.%d, the newest that this package was tested with. "
            "`optimum-gaudi doctor` checks that the two still agree.",
            transformers.__version__,
            *NEWEST_TESTED,
        )


def switch_on_bf16(args: Any) -> None:
    """Set `bf16` on training arguments that are already built."""
    args.bf16 = True
    if hasattr(args, "mixed_precision"):
        args.mixed_precision = "bf16"
    else:
        os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
