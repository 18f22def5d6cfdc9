"""The card's fused optimizer and gradient clipping."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import Backend
from ...models.port import unwrapped
from ...temporary import temporarily
from ..arguments import GaudiTrainingArguments
from ..config import GaudiConfig
from .step_counts import adopt_counts, counted_per_parameter


class FusedUpdate:
    """Which of the two a run uses: as the flags say, else the Gaudi config, else both where they are there."""

    def __init__(self, backend: Backend, args: GaudiTrainingArguments, config: GaudiConfig | None) -> None:
        self._notes: dict[str, str] = {}
        self._on_card, self._sharded = bool(args.use_habana), args.is_sharded
        self._kernels = backend.kernels
        adam = config.use_fused_adam if config else args.optim_is_default
        clip = config.use_fused_clip_norm if config else True
        self.adamw = self._choose("optimizer", args.use_fused_adam, adam, backend.kernels.fused_adamw)
        self.clip_norm = self._choose("clipping", args.use_fused_clip_norm, clip, backend.kernels.fused_clip_norm)

    def _choose(self, role: str, flag: bool | None, default: bool, kernel: Any) -> Any:
        if not (default if flag is None else flag):
            return None
        if kernel is None or self._sharded:
            if self._on_card:
                self._notes[role] = "the weights are sharded" if kernel else "the bridge lacks the fused one"
            return None
        return kernel

    def optimizer(self, trainer: Any, create: Callable[[], Any]) -> Any:
        """What transformers' `create` makes, with the fused class unless the caller chose one."""
        if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None or self.adamw is None:
            return create()
        args = trainer.args
        options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        with temporarily(trainer, "optimizer_cls_and_kwargs", (self.adamw, options)):
            optimizer = create()
        # An empty group is reported to crash FusedAdamW.
        optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
        return optimizer

    def counting_steps(self, trainer: Any) -> AbstractContextManager[None]:
        """Inside, either AdamW has a step count for each parameter, whichever of them saved its state."""
        optimizer, idle_steps = innermost(trainer.optimizer), trainer.args.head_only_steps
        if self._sharded or type(optimizer) not in (self._kernels.fused_adamw, torch.optim.AdamW):
            return nullcontext()
        late = unwrapped(trainer.model).base_model.parameters() if idle_steps else ()
        adopt_counts(optimizer, dict.fromkeys(late, idle_steps))
        return nullcontext() if type(optimizer) is torch.optim.AdamW else counted_per_parameter(optimizer)

    def clipping(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """A replacement for accelerate's `clip_grad_norm_`, which is `stock`."""
        clippers: dict[tuple[Any, ...], Any] = {}

        def clip(parameters: Iterable[nn.Parameter], max_norm: float, norm_type: float = 2) -> Tensor:
            parameters = [parameter for parameter in parameters if parameter.grad is not None]
            dtypes = {parameter.dtype for parameter in parameters}
            # The kernel knows the L2 norm and one dtype. An infinite bound only asks for the norm.
            if norm_type != 2 or len(dtypes) != 1 or math.isinf(max_norm):
                return stock(parameters, max_norm, norm_type)
            if (key := (max_norm, *dtypes)) not in clippers:
                clippers[key] = self.clip_norm(parameters, max_norm)
            return clippers[key].clip_norm(parameters).reshape(())

        return clip

    def describe(self, optimizer: Any) -> str:
        names = {
            "optimizer": type(getattr(optimizer, "optimizer", optimizer)).__name__,
            "clipping": "FusedClipNorm" if self.clip_norm else "torch",
        }
        notes = {role: f" ({note})" for role, note in self._notes.items()}
        return "; ".join(f"{role}: {name}{notes.get(role, '')}" for role, name in names.items())


def innermost(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
