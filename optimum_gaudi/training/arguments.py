"""GaudiTrainingArguments: optimum-habana's names, with defaults that come from detection."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from ..adapter import adapt_transformers_to_gaudi, transformers_is_adapted
from ..backends import Backend, select_backend
from ..backends.cuda import check_graphs_on
from ..backends.options import environment_switch
from ..compat import CHECKPOINTING_MAY_BE_REENTRANT, STOCK_ARGUMENT_DEFAULTS, accelerate_settings
from ..errors import UsageError, check_at_least
from ..execution.fp8.quant_config import refuse_quant_config
from ..models.attention import FUSED_SDPA
from .setup.distributed import check_sharding
from .setup.fields import option, switch
from .setup.legacy_arguments import LegacyArguments


@dataclass
class GaudiTrainingArguments(LegacyArguments):
    """transformers' TrainingArguments, plus the options for a Gaudi card. None means "detect"."""

    use_habana: bool | None = switch("Require a Gaudi card. By default one is used if it is there.")
    gaudi_config_name: str | None = option(None, "A gaudi_config.json, its folder, or its name on the Hub.")
    use_lazy_mode: bool | None = switch("Require the bridge's lazy mode, or with False its eager mode.")
    use_hpu_graphs_for_training: bool | None = switch("Replay HPU graphs in training. Default: in lazy mode.")
    use_hpu_graphs_for_inference: bool | None = switch("Replay HPU graphs in evaluation. Default: in lazy mode.")
    max_graphs: int | None = option(None, "Most batch shapes, in training and in evaluation each. The recipes plan 8.")
    max_hpu_graphs: int | None = option(None, "optimum-habana's name for --max_graphs.")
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
    use_fused_adam: bool | None = switch("Use the card's FusedAdamW. Default: the Gaudi config's, else unless --optim.")
    use_fused_clip_norm: bool | None = switch("Use the card's FusedClipNorm. Default: the Gaudi config's, else yes.")
    sdp_on_bf16: bool = option(False, "Let torch's unfused SDPA accumulate in bf16.")
    pipelining_fwd_bwd: bool = option(False, "In lazy mode, launch the forward pass before building the backward.")

    batch_seconds: float | None = option(
        None, "The recipes: padded audio per device and batch, in place of batch sizes."
    )
    workers: int | None = field(
        default=None,
        kw_only=True,
        metadata={"help": "The recipes: processes that make batches. Default: one per core, none on a CPU."},
    )
    head_only_steps: int = option(0, "First steps in which only the head is updated.")
    early_stopping_patience: int | None = option(
        None, "Stop after so many evaluations without a new best, and keep it."
    )

    throughput_warmup_steps: int = option(0, "First steps, and evaluation batches, left out of the reported rates.")
    adjust_throughput: bool = option(False, "Also leave logging, evaluation and saving out of the training rates.")
    profiling_warmup_steps: int = option(0, "Training steps before the profiler starts.")
    profiling_steps: int = option(0, "Training steps to trace into OUTPUT_DIR/hpu_profile/train.")
    profiling_warmup_steps_eval: int = option(0, "Evaluation batches before the profiler starts.")
    profiling_steps_eval: int = option(0, "Evaluation batches to trace into OUTPUT_DIR/hpu_profile/eval.")
    profiling_record_shapes: bool = option(True, "Record the operators' input shapes in traces.")
    profiling_with_stack: bool = option(False, "Record source locations in traces.")

    cuda_graphs: bool = option(False, "On a GPU, replay CUDA graphs in training and evaluation.")
    freeze_batch_norm: bool | None = switch("Keep batch norm's statistics. Default: those it has, unless pretraining.")

    # Stock fields with another default.
    optim: str | None = option(None, "The optimizer. Default: FusedAdamW on a card, else transformers' AdamW.")
    bf16: bool | None = switch("Train under bf16 autocast. Default: where the device has bf16 natively.")
    torch_compile: bool | None = switch("Compile the model. Default: on a card in eager mode.")
    logging_nan_inf_filter: bool = option(False, "Not needed: such steps are counted. Reads the device at every step.")
    resume_from_checkpoint: str | None = option(
        None, "A checkpoint-N folder. With no value the newest whole one, if there is any.", nargs="?", const=True
    )

    def __post_init__(self) -> None:
        refuse_quant_config("training", ", and use it with transcribe or evaluate afterwards")
        self._settle_legacy_fields()
        backend = self._select_backend()
        if self.torch_compile_backend or self.torch_compile_mode:
            self.torch_compile = True
        self._check_mode(backend)
        self._check_values()
        self.use_habana, self.use_lazy_mode = backend.device.type == "hpu", backend.lazy
        self.use_cpu = backend.device.type == "cpu"
        self.max_graphs = self.max_graphs or self.max_hpu_graphs
        self._settle_checkpoint_fields()
        if self.gradient_checkpointing and CHECKPOINTING_MAY_BE_REENTRANT:
            # The reentrant kind fails under DDP's search for unused parameters, and gives LoRA no gradient.
            self.gradient_checkpointing_kwargs: Any = {"use_reentrant": False} | (
                self.gradient_checkpointing_kwargs or {}
            )
        if self.bf16 is None:
            self.bf16 = backend.has_native_bf16() and not self.fp16
        if backend.device.type == "cuda" and self.tf32 is None and not (self.bf16 or self.fp16):
            self.tf32: bool | None = False  # Or transformers switches it on for --torch_compile.
        if self.tf32 is False:
            backend.forbid_tf32()
        self.optim_is_default = self.optim is None
        if self.optim is None:
            # The card lists no kernel for torch's fused AdamW, which is transformers' default.
            self.optim = "adamw_torch" if self.use_habana else STOCK_ARGUMENT_DEFAULTS["optim"]
        if self.sdp_on_bf16:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # Despite its home, for every device.
        if self.use_habana:
            self._prepare_for_card()
        with accelerate_settings(**vars(self)):
            super().__post_init__()
        check_sharding(self)
        if self.cuda_graphs:
            self._check_cuda_graphs()

    @property
    def device(self) -> torch.device:
        device = super().device
        # Older accelerate says "cpu:0" on several ranks, and torch loads no optimizer state onto that.
        return torch.device("cpu") if device.type == "cpu" else device

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP or DeepSpeed owns the weights, by flag or through `accelerate launch`."""
        launched = (environment_switch(name) for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"))
        return bool(self.fsdp or self.deepspeed or any(launched))

    @property
    def follows_evaluation(self) -> bool:
        """Whether the scores during training decide which weights are kept, or the learning rate."""
        follows_scores = self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
        return self.load_best_model_at_end or self.save_strategy == "best" or follows_scores

    def _settle_checkpoint_fields(self) -> None:
        resume = self.resume_from_checkpoint
        self.resume_from_checkpoint = {"true": True, "false": None}.get(str(resume).lower(), resume)  # type: ignore[assignment]
        if self.early_stopping_patience:
            self.load_best_model_at_end = True
        if self.load_best_model_at_end and "no" in (self.eval_strategy, self.save_strategy):
            raise UsageError(
                "The best checkpoint is chosen among evaluated and saved ones. "
                "Set both --eval_strategy and --save_strategy to steps, or to epoch."
            )
        # transformers takes every metric but the loss for one that should rise.
        if self.greater_is_better is None and (self.metric_for_best_model or "").endswith(("wer", "cer")):  # type: ignore[has-type]
            self.greater_is_better = False

    def _prepare_for_card(self) -> None:
        for name in ("fp16", "fp16_full_eval", "tf32"):
            if getattr(self, name):
                raise UsageError(f"--{name} cannot be used on a Gaudi card, whose fused kernels lack it. Use --bf16.")
        # Gather predictions on the host: joining them on the card would compile a new shape for every batch.
        self.eval_accumulation_steps: int = self.eval_accumulation_steps or 1
        if not transformers_is_adapted():
            adapt_transformers_to_gaudi()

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

    def _check_cuda_graphs(self) -> None:
        check_graphs_on(self.device)
        if self.n_gpu > 1:
            raise UsageError("--cuda_graphs needs a process for each GPU. Use torchrun, or set CUDA_VISIBLE_DEVICES.")

    def _check_values(self) -> None:
        for name in ("fp16", "fp16_full_eval", "torch_compile"):
            if self.cuda_graphs and getattr(self, name):
                raise UsageError(f"--cuda_graphs cannot be used with --{name}. Drop one of the two.")
        check_at_least(1, self, "max_graphs", "max_hpu_graphs", "early_stopping_patience")
        check_at_least(1, self, "per_device_train_batch_size", "per_device_eval_batch_size")
        check_at_least(0, self, "workers", "head_only_steps", "throughput_warmup_steps", "profiling_warmup_steps")
        check_at_least(0, self, "profiling_steps", "profiling_warmup_steps_eval", "profiling_steps_eval")
        if self.batch_seconds is not None and not 0 < self.batch_seconds < math.inf:
            raise UsageError(f"--batch_seconds is {self.batch_seconds}. Give a positive number of seconds.")
        if self.max_graphs and self.max_hpu_graphs and self.max_graphs != self.max_hpu_graphs:
            raise UsageError("--max_graphs and --max_hpu_graphs are one setting, but differ. Drop one of them.")
        if self.head_only_steps and self.is_sharded:
            raise UsageError("--head_only_steps cannot be used with FSDP or DeepSpeed. Drop it, or use DDP.")
        if self.attn_implementation not in (None, "eager", "sdpa", FUSED_SDPA):
            raise UsageError(
                f"Unknown --attn_implementation {self.attn_implementation!r}. Choose {FUSED_SDPA}, sdpa or eager."
            )
        for name in ("flash_attention_recompute", "flash_attention_fast_softmax"):
            if getattr(self, name) and self.attn_implementation not in (None, FUSED_SDPA):
                raise UsageError(f"--{name} is an option of {FUSED_SDPA}. Drop it, or --attn_implementation.")
