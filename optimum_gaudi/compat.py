"""Every difference between the supported transformers releases that the package has to know."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from typing import Any

import transformers
from packaging.version import Version
from torch import nn
from transformers.integrations import deepspeed
from transformers.modeling_outputs import Seq2SeqLMOutput
from transformers.models.wav2vec2 import modeling_wav2vec2

from .log import logger

NEWEST_TESTED = (5, 27)

STOCK_ARGUMENT_DEFAULTS: dict[str, Any] = {
    field.name: field.default for field in fields(transformers.TrainingArguments)
}

# Releases that collect hidden states with hooks report the last layer's output. Earlier ones report
# it after the stable encoder's final norm.
LAST_HIDDEN_STATE_IS_NORMED = not getattr(modeling_wav2vec2.Wav2Vec2PreTrainedModel, "_can_record_outputs", None)

# With a weighted layer sum, earlier releases return the hidden states unasked.
LAYER_SUMS_REVEAL_HIDDEN_STATES = not hasattr(modeling_wav2vec2, "filter_output_hidden_states")

CACHE_FIELD = "cache" if "cache" in {field.name for field in fields(Seq2SeqLMOutput)} else "past_key_values"

CHECKPOINTING_MAY_BE_REENTRANT = "activation_checkpointing" not in STOCK_ARGUMENT_DEFAULTS

# After resuming in mid-epoch, these miscount the batches and never step on a last group that is short.
RESUMED_EPOCH_DROPS_ITS_SHORT_STEP = Version(transformers.__version__).release < (4, 57)


def drop_hub_kernels(model: nn.Module) -> None:
    """Undo recent releases' default of Hub kernels, under which `model.train()` raises on a Gaudi card."""
    for module in model.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False  # type: ignore[assignment]


@contextmanager
def unpartitioned() -> Iterator[None]:
    """Load models whole; ZeRO-3 partitions them when training starts. Its own loading trips over the weight norm."""
    config, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config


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


@contextmanager
def accelerate_settings(args: Any) -> Iterator[None]:
    """transformers 4 hands bf16 and compilation to accelerate in variables, and leaves them set for every later run."""
    settings = {
        "ACCELERATE_MIXED_PRECISION": "fp16" if args.fp16 else "bf16" if args.bf16 else None,
        "ACCELERATE_DYNAMO_BACKEND": args.torch_compile_backend,
        "ACCELERATE_DYNAMO_MODE": args.torch_compile_mode,
    }
    previous = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update({name: value for name, value in settings.items() if value})
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(previous)
