"""From training arguments to a model's kernels and execution."""

from dataclasses import replace
from typing import Any

from ...adapter import ensure_adapted
from ...backends import Backend
from ...compat import drop_hub_kernels, switch_on_bf16
from ...data.text.vocabulary import check_ctc_head
from ...errors import UsageError
from ...execution.plan import ExecutionPlan
from ...models.attention import register_attention
from ...models.batch_norm import freeze_statistics
from ...models.one_channel import guard_one_channel_convolutions
from ...models.port import head_is_tied, ported_modules, static_head
from ..arguments import GaudiTrainingArguments
from ..config import GaudiConfig


def apply_gaudi_config(config: GaudiConfig, args: GaudiTrainingArguments, backend: Backend) -> None:
    if config.use_torch_autocast:
        switch_on_bf16(args)
    if args.use_habana and args.bf16:
        config.declare_autocast_bf16_fp32_ops()
    backend.set_dynamic_shapes(config.use_dynamic_shapes)


def configure_kernels(model: Any, args: GaudiTrainingArguments) -> None:
    """Adapt `model` if it has a port, and give it the attention and kernel options that `args` name."""
    ensure_adapted(model)
    if args.head_only_steps and head_is_tied(model):
        raise UsageError("--head_only_steps has no head to train: this model's is part of its decoder. Drop it.")
    if args.use_habana:
        drop_hub_kernels(model)
        guard_one_channel_convolutions(model)  # LoRA's own, and those of a model without a port.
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
    is_pretraining = (head := static_head(model)) is not None and head.task == "pretraining"
    freeze_statistics(model, bool(args.freeze_batch_norm) if is_pretraining else args.freeze_batch_norm)


def check_vocabulary(model: Any, processor: Any) -> None:
    """Refuse a CTC head that disagrees with its tokenizer."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if hasattr(tokenizer, "word_delimiter_token") and (head := static_head(model)) and head.task == "ctc":
        check_ctc_head(head.config, tokenizer, "The model")


def choose_plan(
    model: Any, args: GaudiTrainingArguments, config: GaudiConfig, backend: Backend, graph_budget: int
) -> tuple[ExecutionPlan, list[str]]:
    """What `args` ask for, else the device's best that `model` allows; and why any of that best was given up."""
    best, notes = ExecutionPlan.best_for(backend), []

    def decide(flag: str, default: bool, obstacle: str | None) -> bool:
        asked = getattr(args, flag)
        if obstacle and asked:
            raise UsageError(f"--{flag} cannot be used: {obstacle}. Drop one of the two.")
        if obstacle and asked is None and default:
            notes.append(f"{flag} is off: {obstacle}.")
        return not obstacle and (default if asked is None else bool(asked))

    not_static = None if static_head(model) else f"{type(model).__name__} has no static port to capture"
    sharded = "FSDP and DeepSpeed move weights between steps" if args.is_sharded else None
    checkpointed = None
    if args.gradient_checkpointing or any(getattr(m, "gradient_checkpointing", False) for m in model.modules()):
        checkpointed = "gradient checkpointing restores the random state from Python, which a replay does not run"

    left_to_transformers = args.torch_compile and (not_static or sharded)
    cuda_graphs = decide("cuda_graphs", False, not_static or sharded or checkpointed)
    plan = ExecutionPlan(
        backend,
        training_graphs=cuda_graphs
        or decide("use_hpu_graphs_for_training", best.training_graphs, not_static or sharded or checkpointed),
        inference_graphs=cuda_graphs
        or decide("use_hpu_graphs_for_inference", best.inference_graphs, not_static or sharded),
        compiled=best.compiled and not left_to_transformers and decide("torch_compile", True, not_static or sharded),
        bf16_autocast=bool(args.bf16),
        max_graphs=args.max_graphs or graph_budget,
        free_intermediates=args.disable_tensor_cache_hpu_graphs,
    )
    if config.use_dynamic_shapes and args.use_habana and not backend.lazy:
        notes.append("use_dynamic_shapes has no effect: it belongs to lazy mode.")
    elif config.use_dynamic_shapes and args.use_habana and (plan.training_graphs or plan.inference_graphs):
        notes.append(
            "use_dynamic_shapes has no effect from the first HPU graph on, which switches them off for the process. "
            "To keep them, set --use_hpu_graphs_for_training and --use_hpu_graphs_for_inference to False."
        )
    return plan, notes


def memory_remedy(backend: Backend, training: bool) -> str:
    """The flags that make a phase need less memory."""
    if training:
        remedy = (
            "Lower --per_device_train_batch_size or --batch_seconds (and raise --gradient_accumulation_steps) or "
            "--max_duration_in_seconds, or add --gradient_checkpointing"
        )
        remedy += " or --flash_attention_recompute" if backend.needs_static_shapes else ""
    else:
        remedy = "Lower --per_device_eval_batch_size"
        remedy += ", or add --disable_tensor_cache_hpu_graphs" if backend.lazy else ""
    if backend.lazy:
        phase = "training" if training else "inference"
        remedy += f". Each graph keeps its activations: lower --max_graphs, or set --use_hpu_graphs_for_{phase} False"
    return f"{remedy}."
