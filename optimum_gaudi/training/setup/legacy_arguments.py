"""Fields that keep old command lines working: optimum-habana's that have no job here, and transformers 4's."""

import math
import warnings
from dataclasses import dataclass, fields
from typing import Any

from transformers import TrainingArguments

from ...compat import STOCK_ARGUMENT_DEFAULTS
from ...errors import UsageError
from ...log import logger
from .fields import option, switch

_STATIC = "the whole model is compiled, once for each static shape"
_NO_FP8 = "FP8 is for inference; train with --bf16, then run optimum-gaudi calibrate"
# A field's help is also its verdict: the parser hands any other metadata to argparse, which refuses it.
_IGNORED, _REFUSED = "No effect: ", "Refused: "


def _ignored(default: Any, why: str, **metadata: Any) -> Any:
    return option(default, f"{_IGNORED}{why}.", **metadata)


def _refused(default: Any, why: str) -> Any:
    return option(default, f"{_REFUSED}{why}.")


_BARE = {"nargs": "?", "const": True}


@dataclass
class LegacyArguments(TrainingArguments):
    use_compiled_autograd: bool = _ignored(False, "backward is compiled together with forward")
    use_regional_compilation: bool = _ignored(False, _STATIC)
    compile_from_sec_iteration: bool = _ignored(False, _STATIC)
    compile_dynamic: bool | None = _ignored(None, _STATIC, **_BARE)
    cache_size_limit: int | None = _ignored(None, _STATIC)
    inline_inbuilt_nn_modules: bool | None = _ignored(None, _STATIC, **_BARE)
    allow_unspec_int_on_nn_module: bool | None = _ignored(None, _STATIC, **_BARE)
    use_zero3_leaf_promotion: bool = _ignored(False, "a sharded model is not compiled by this package")
    distribution_strategy: str = _ignored("ddp", "gradients are always reduced by DDP", choices=["ddp", "fast_ddp"])
    ignore_eos: bool = _ignored(True, "generation ends when every row has")
    non_blocking_data_copy: bool = _ignored(False, "transformers copies the batches")
    flash_attention_causal_mask: bool = _ignored(False, "the model builds its own causal mask")

    fp8: bool = _refused(False, _NO_FP8)
    minimize_memory: bool = _refused(False, _NO_FP8)
    flash_attention_fp8: bool = _refused(False, _NO_FP8)
    context_parallel_size: int = _refused(1, "a clip is never split across cards; use data parallelism")

    use_hpu_graphs: bool | None = switch("Deprecated name of --use_hpu_graphs_for_inference.")

    # Gone from transformers 5.
    overwrite_output_dir: bool = option(False, "Replace a run that the output folder already holds.")
    warmup_ratio: float | None = option(None, "Share of the steps for learning-rate warm-up, unless --warmup_steps.")
    group_by_length: bool = option(False, "Batch examples of similar length. The recipes always do.")
    half_precision_backend: str = option(
        "auto", "All mean the device's autocast.", choices=["auto", "hpu_amp", "cpu_amp"]
    )

    def __post_init__(self) -> None:
        ratio = self.warmup_ratio or 0.0
        if not 0 <= ratio <= 1:
            raise UsageError(f"--warmup_ratio is {ratio}. Give a share from 0 to 1.")
        if self.group_by_length and "train_sampling_strategy" in STOCK_ARGUMENT_DEFAULTS:
            self.train_sampling_strategy = "group_by_length"
        self.half_precision_backend = "auto"
        # Releases disagree on what the ratio does to warmup_steps, so none of them gets to see it.
        self.warmup_ratio = STOCK_ARGUMENT_DEFAULTS.get("warmup_ratio")
        super().__post_init__()
        self.warmup_ratio = ratio

    def get_warmup_steps(self, num_training_steps: int) -> int:
        if self.warmup_steps:
            return int(super().get_warmup_steps(num_training_steps))
        return math.ceil(num_training_steps * (self.warmup_ratio or 0))

    def _settle_legacy_fields(self) -> None:
        """Refuse what cannot be honoured, and say what is ignored."""
        if self.distribution_strategy not in ("ddp", "fast_ddp"):
            raise UsageError(f"Unknown --distribution_strategy {self.distribution_strategy!r}. Choose ddp.")
        given = [each for each in fields(LegacyArguments) if getattr(self, each.name) != each.default]
        verdicts = {each.name: each.metadata.get("help", "") for each in given}
        for name, verdict in verdicts.items():
            if verdict.startswith(_REFUSED):
                raise UsageError(f"--{name} cannot be used: {verdict.removeprefix(_REFUSED)}")
        for name, verdict in verdicts.items():
            if verdict.startswith(_IGNORED):
                logger.warning("--%s has no effect: %s", name, verdict.removeprefix(_IGNORED))
        if self.use_hpu_graphs:
            warnings.warn("--use_hpu_graphs is deprecated; use --use_hpu_graphs_for_inference.", FutureWarning, 4)
            self.use_hpu_graphs_for_inference: bool | None = True
