"""Low-rank fine-tuning, through peft."""

import os
from dataclasses import dataclass, field
from typing import Any

from ..errors import UsageError, first_line, import_extra
from ..log import logger
from ..models.attention import own_names
from ..training.setup.fields import option


@dataclass(kw_only=True)
class LoraArguments:
    lora_rank: int = option(0, "Train LoRA matrices of this rank and the head, instead of the whole model.")
    lora_alpha: int | None = option(None, "LoRA's scale is alpha / rank. Default: twice the rank.")
    lora_dropout: float = option(0.0, "Dropout on the input of the LoRA matrices.")
    lora_target_modules: list[str] = field(
        default_factory=lambda: ["q_proj", "v_proj"], metadata={"help": "The layers that get LoRA matrices."}
    )

    def __post_init__(self) -> None:
        if self.lora_rank < 0:
            raise UsageError(f"--lora_rank is {self.lora_rank}. Set it to 1 or more.")
        if not 0 <= self.lora_dropout < 1:
            raise UsageError(f"--lora_dropout is {self.lora_dropout}. Give a probability below 1.")
        if not self.lora_rank and (self.lora_alpha is not None or self.lora_dropout):
            raise UsageError("--lora_alpha and --lora_dropout do nothing without LoRA. Add --lora_rank.")


def with_lora(model: Any, arguments: Any, sharded: bool) -> Any:
    """`model` wrapped by peft if the arguments ask for it. Its head is trained whole."""
    if not getattr(arguments, "lora_rank", 0):
        return model
    if sharded:
        raise UsageError("--lora_rank cannot be used with FSDP or DeepSpeed. Use DDP: there is little to shard.")
    peft = import_extra("peft", "lora", "--lora_rank")
    config = peft.LoraConfig(
        r=arguments.lora_rank,
        lora_alpha=arguments.lora_alpha or 2 * arguments.lora_rank,
        lora_dropout=arguments.lora_dropout,
        target_modules=own_names(model, arguments.lora_target_modules),
        modules_to_save=list(model.head_layers) or None,
    )
    try:
        model = peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(
            f"Cannot add LoRA ({first_line(error)}). Name linear layers in --lora_target_modules."
        ) from error
    if os.path.isdir(base := config.base_model_name_or_path or ""):  # So that a checkpoint loads from any folder.
        config.base_model_name_or_path = os.path.abspath(base)
    logger.info("LoRA: training {:,} of {:,} parameters.".format(*model.get_nb_trainable_parameters()))
    return model
