"""Every difference between the supported transformers releases that the package knows, and their private names."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn
from transformers.integrations import deepspeed
from transformers.modeling_outputs import Seq2SeqLMOutput
from transformers.models.wav2vec2 import modeling_wav2vec2
from transformers.utils import cached_file

from .log import logger
from .temporary import temporarily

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

# From 5.0 on, weights are rounded to the config's dtype as they load. Parakeet's says bf16 of weights in fp32.
LOAD_IN_FLOAT32 = {"dtype": torch.float32} if Version(transformers.__version__).major >= 5 else {}


def drop_hub_kernels(model: nn.Module) -> None:
    """Undo recent releases' default of Hub kernels, under which `model.train()` raises on a Gaudi card."""
    for module in model.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False  # type: ignore[assignment]


def unpartitioned() -> AbstractContextManager[None]:
    """Load models whole; ZeRO-3 partitions them when training starts. Its own loading trips over the weight norm."""
    return temporarily(deepspeed, "_hf_deepspeed_config_weak_ref", None)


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


def pickles_weights(args: Any) -> bool:
    """Whether the model is written with `torch.save`, as only transformers 4 can be told to."""
    return not getattr(args, "save_safetensors", True)


@contextmanager
def accelerate_settings(**flags: Any) -> Iterator[None]:
    """transformers 4 hands bf16 and compilation to accelerate in variables, and leaves them set for every later run."""
    settings = {
        "ACCELERATE_MIXED_PRECISION": "fp16" if flags.get("fp16") else "bf16" if flags.get("bf16") else None,
        "ACCELERATE_DYNAMO_BACKEND": flags.get("torch_compile_backend"),
        "ACCELERATE_DYNAMO_MODE": flags.get("torch_compile_mode"),
    }
    previous = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update({name: value for name, value in settings.items() if value})
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(previous)


# transformers' private names. No other module touches one.


class PrivateModelHooks:
    """What a ported model tells transformers."""

    _supports_sdpa = True

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        return True  # Stock decides by searching the source of the class's module.

    def _init_weights(self, module: nn.Module) -> None:
        """Published checkpoints often lack the mask's embedding, and older releases leave it as raw memory."""
        super()._init_weights(module)  # type: ignore[misc]
        embedding = getattr(module, "masked_spec_embed", None)
        if embedding is not None and not getattr(embedding, "_is_hf_initialized", False):
            nn.init.uniform_(embedding)


def attention_of(config: Any) -> Any:
    return config._attn_implementation


def set_attention(config: Any, implementation: str) -> None:
    config._attn_implementation = implementation


def supports_sdpa(model: Any) -> bool:
    return model._supports_sdpa


def keep_input_grad_hook(model: Any, hook: Any) -> None:
    """Where `disable_input_require_grads` looks for it."""
    model._require_grads_hook, model._require_grads_hooks = hook, [hook]


def is_trainable(feature_encoder: Any) -> bool:
    return feature_encoder._requires_grad


def adapter_weights(model: Any) -> dict[str, nn.Parameter]:
    """An MMS model's attention adapters and CTC head."""
    return model._get_adapters()


def position_buckets(wavlm_attention: Any, offsets: Tensor) -> Tensor:
    return wavlm_attention._relative_positions_bucket(offsets)


def generation_defaults(config: Any) -> dict[str, Any]:
    return vars(transformers.GenerationConfig()) | getattr(config, "_get_default_generation_params", dict)()


def whisper_max_length(model: Any, prompts: Tensor, max_length: int) -> int:
    """With the prompt. Releases differ in whether it counts towards `max_length`."""
    lengths = SimpleNamespace(max_length=max_length, max_new_tokens=None)
    model._set_max_new_tokens_and_length(model.config, prompts, lengths)
    return lengths.max_length


def make_explicit(generation_config: Any) -> None:
    """Or loading it after a save would derive it from the model's config again."""
    generation_config._from_model_config = False


def hub_file(name: str, file: str, **options: Any) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **options)


def train_batch_size(trainer: Any) -> int:
    """The one in use, which a search for the largest may have lowered."""
    return trainer._train_batch_size


def wrap_checkpoint_saving(trainer: Any, around: Callable[[Path], AbstractContextManager[None]]) -> None:
    """Have `trainer` write each checkpoint inside `around(the run's folder)`."""

    stock = trainer._save_checkpoint

    def save(model: Any, trial: Any) -> None:
        with around(Path(trainer._get_output_dir(trial=trial))):
            stock(model, trial)

    trainer._save_checkpoint = save


def wrap_optimizer_loading(trainer: Any, around: Callable[[], AbstractContextManager[None]]) -> None:
    stock = trainer._load_optimizer_and_scheduler

    def load(checkpoint: str | None) -> None:
        with around():
            stock(checkpoint)

    trainer._load_optimizer_and_scheduler = load
