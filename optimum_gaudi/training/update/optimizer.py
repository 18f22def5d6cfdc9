"""The card's fused optimizer and gradient clipping."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from ...backends import Backend
from ..arguments import GaudiTrainingArguments
from ..config import GaudiConfig


class FusedUpdate:
    """Which of the two a run uses: as the flags say, else the Gaudi config, else both where they are there."""

    def __init__(self, backend: Backend, args: GaudiTrainingArguments, config: GaudiConfig | None) -> None:
        self._notes: dict[str, str] = {}
        self._on_card, self._sharded = bool(args.use_habana), args.is_sharded
        adam = config.use_fused_adam if config else args.optim_is_default
        clip = config.use_fused_clip_norm if config else True
        self.adamw = self._choose("optimizer", args.use_fused_adam, adam, backend.fused_adamw())
        self.clip_norm = self._choose("clipping", args.use_fused_clip_norm, clip, backend.fused_clip_norm())

    def _choose(self, role: str, flag: bool | None, default: bool, kernel: Any) -> Any:
        if not (default if flag is None else flag):
            return None
        if kernel is None or self._sharded:
            if self._on_card:
                self._notes[role] = "the weights are sharded" if kernel else "the bridge lacks the fused one"
            return None
        return kernel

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
