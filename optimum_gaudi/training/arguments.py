"""GaudiTrainingArguments: optimum-habana's names, with defaults that come from detection."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments

from ..adapter import adapt_transformers_to_gaudi, transformers_is_adapted
from ..backends import Backend, select_backend
from ..errors import UsageError
from ..models.attention import FUSED_SDPA


def option(default: Any, help: str, **metadata: Any) -> Any:
    """A dataclass field that is also a documented command-line flag."""
    return field(default=default, metadata={"help": help, **metadata})


def switch(help: str) -> Any:
    """A field that is None unless set, and whose flag alone means True."""
    return option(None, help, nargs="?", const=True)


@dataclass
class GaudiTrainingArguments(TrainingArguments):
    """transformers' TrainingArguments, plus the options for a Gaudi card. None means "detect"."""

    use_habana: bool | None = switch("Require a Gaudi card. By default one is used if it is there.")
    gaudi_config_name: str | None = option(None, "A gaudi_config.json, its folder, or its name on the Hub.")
    use_lazy_mode: bool | None = switch("Require the bridge's lazy mode, or with False its eager mode.")
    use_hpu_graphs_for_training: bool | None = switch("Replay HPU graphs in training. Default: in lazy mode.")
    use_hpu_graphs_for_inference: bool | None = switch("Replay HPU graphs in evaluation. Default: in lazy mode.")
    max_hpu_graphs: int | None = option(None, "Most shapes to keep a graph for, in training and evaluation each.")
    disable_tensor_cache_hpu_graphs: bool = option(False, "Free evaluation graphs' intermediates between replays.")
    attn_implementation: str | None = option(
        None, f"Default: {FUSED_SDPA} on a card, else the model's own.", choices=["eager", "sdpa", FUSED_SDPA]
    )
    flash_attention_recompute: bool | None = switch(
        "FusedSDPA recomputes probabilities in backward, to save memory. Default: FLASH_ATTENTION_RECOMPUTE."
    )
    flash_attention_fast_softmax: bool | None = switch(
        "FusedSDPA's low-precision softmax, in evaluation only. Default: FLASH_ATTENTION_FAST_SOFTMAX."
    )
    use_fused_ctc: bool = option(True, "Use the card's fused CTC kernel where there is one.")
    num_buckets: int = option(8, "Most batch shapes that the recipes plan for training, and for evaluation.")

    # Stock fields with another default, and one that transformers 5 dropped.
    bf16: bool | None = switch("Train under bf16 autocast. Default: where the device has bf16 natively.")
    torch_compile: bool | None = switch("Compile the model. Default: on a card in eager mode.")
    logging_nan_inf_filter: bool = option(False, "Hide non-finite losses in the log. Reads the device at every step.")
    overwrite_output_dir: bool = option(False, "Replace a run that the output folder already holds.")

    def __post_init__(self) -> None:
        backend = self._select_backend()
        if self.torch_compile_backend or self.torch_compile_mode:
            self.torch_compile = True
        self._check_mode(backend)
        self._check_values()
        self.use_habana, self.use_lazy_mode = backend.device.type == "hpu", backend.lazy
        self.use_cpu = backend.device.type == "cpu"
        if self.bf16 is None:
            self.bf16 = backend.has_native_bf16() and not self.fp16
        if self.use_habana:
            if self.optim == "adamw_torch_fused":  # type: ignore[has-type]
                self.optim = "adamw_torch"  # The card has no kernel for torch's fused one.
            if not transformers_is_adapted():
                adapt_transformers_to_gaudi()
        super().__post_init__()

    def _select_backend(self) -> Backend:
        if self.use_habana and self.use_cpu:
            raise UsageError("--use_habana and --use_cpu contradict each other. Drop one of them.")
        if self.use_habana is None and not self.use_cpu:
            return select_backend("auto")
        if self.use_habana:
            return select_backend("hpu")
        return select_backend("cuda" if torch.cuda.is_available() and not self.use_cpu else "cpu")

    def _check_mode(self, backend: Backend) -> None:
        """The bridge's mode is fixed when it loads, so a flag can only agree with it or be refused."""
        lazy_flags = ("use_lazy_mode", "use_hpu_graphs_for_training", "use_hpu_graphs_for_inference")
        needs_lazy = next((f"--{name}" for name in lazy_flags if getattr(self, name)), None)
        needs_eager = "--torch_compile" if self.torch_compile else None
        if self.use_lazy_mode is False:
            needs_eager = "--use_lazy_mode False"

        if needs_lazy and backend.device.type != "hpu":
            raise UsageError(f"{needs_lazy} needs a Gaudi card, but this run is on {backend.name}. Drop the flag.")
        if needs_lazy and not backend.lazy:
            raise UsageError(
                f"{needs_lazy} needs lazy mode, but the Gaudi bridge is in eager mode. "
                "Start with PT_HPU_LAZY_MODE=1 (or --hpu_mode lazy), or drop the flag."
            )
        if needs_eager and backend.lazy:
            raise UsageError(
                f"{needs_eager} needs eager mode, but the Gaudi bridge is in lazy mode. "
                "Start with PT_HPU_LAZY_MODE=0 (or --hpu_mode eager), or drop the flag."
            )

    def _check_values(self) -> None:
        for name in ("num_buckets", "max_hpu_graphs", "per_device_train_batch_size", "per_device_eval_batch_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"--{name} is {value}. Set it to 1 or more.")
        if self.attn_implementation not in (None, "eager", "sdpa", FUSED_SDPA):
            raise UsageError(
                f"Unknown --attn_implementation {self.attn_implementation!r}. Choose {FUSED_SDPA}, sdpa or eager."
            )
        for name in ("flash_attention_recompute", "flash_attention_fast_softmax"):
            if getattr(self, name) and self.attn_implementation not in (None, FUSED_SDPA):
                raise UsageError(f"--{name} is an option of {FUSED_SDPA}. Drop it, or --attn_implementation.")
