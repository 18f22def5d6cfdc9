"""From training arguments to a model's kernels and execution."""

from dataclasses import replace
from typing import Any

from ..adapter import ensure_adapted
from ..backends import Backend
from ..compat import drop_hub_kernels
from ..errors import UsageError
from ..models.attention import register_attention
from ..models.port import ported_modules, static_head
from ..runner import DEFAULT_MAX_GRAPHS, Execution
from .arguments import GaudiTrainingArguments


def configure_kernels(model: Any, args: GaudiTrainingArguments) -> None:
    """Adapt `model` if it has a port, and give it the attention and kernel options that `args` name."""
    ensure_adapted(model)
    if args.use_habana:
        drop_hub_kernels(model)
    if args.attn_implementation is not None:
        register_attention()
        model.set_attn_implementation(args.attn_implementation)
    chosen = {
        "fused_ctc": args.use_fused_ctc,
        "recompute": args.flash_attention_recompute,
        "fast_softmax": args.flash_attention_fast_softmax,
    }
    for module in ported_modules(model):
        module.kernel_options = replace(module.kernel_options, **{k: v for k, v in chosen.items() if v is not None})


def choose_execution(model: Any, args: GaudiTrainingArguments, backend: Backend) -> tuple[Execution, list[str]]:
    """What `args` ask for, else the device's best that `model` allows; and why any of that best was given up."""
    best, notes = Execution.best_for(backend), []

    def decide(flag: str, default: bool, obstacle: str | None) -> bool:
        asked = getattr(args, flag)
        if obstacle and asked:
            raise UsageError(f"--{flag} cannot be used: {obstacle}. Drop one of the two.")
        if obstacle and asked is None and default:
            notes.append(f"{flag} is off: {obstacle}.")
        return not obstacle and (default if asked is None else bool(asked))

    not_static = None if static_head(model) else f"{type(model).__name__} has no static port to capture"
    sharded = "FSDP and DeepSpeed move weights between steps" if args.fsdp or args.deepspeed else None
    checkpointed = None
    if args.gradient_checkpointing or any(getattr(m, "gradient_checkpointing", False) for m in model.modules()):
        checkpointed = "gradient checkpointing restores the random state from Python, which a replay does not run"

    execution = Execution(
        training_graphs=decide(
            "use_hpu_graphs_for_training", best.training_graphs, not_static or sharded or checkpointed
        ),
        inference_graphs=decide("use_hpu_graphs_for_inference", best.inference_graphs, not_static or sharded),
        # Anywhere else, --torch_compile is left to transformers.
        compiled=best.compiled and not not_static and not sharded and args.torch_compile is not False,
        bf16_autocast=bool(args.bf16),
        max_graphs=args.max_hpu_graphs or max(DEFAULT_MAX_GRAPHS, args.num_buckets),
        free_intermediates=args.disable_tensor_cache_hpu_graphs,
    )
    return execution, notes
