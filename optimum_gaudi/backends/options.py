"""The user's choices among kernels."""

import os
from dataclasses import dataclass

from ..errors import UsageError


def environment_switch(name: str) -> bool | None:
    """The value of an on/off environment variable, or None when it is unset."""
    value = os.environ.get(name, "").strip().lower()
    if not value:
        return None
    if value not in ("0", "1", "false", "true"):
        raise UsageError(f"The variable {name} is {os.environ[name]!r}. Set it to 1 or 0, or unset it.")
    return value in ("1", "true")


@dataclass(frozen=True)
class KernelOptions:
    """How to use the fused kernels, on devices that have them."""

    fused_ctc: bool = True
    recompute: bool = False
    """Recompute attention probabilities in backward instead of storing them."""
    fast_softmax: bool = False
    """Reduced-precision softmax, applied only where no gradient is needed."""

    @classmethod
    def from_environment(cls) -> "KernelOptions":
        return cls(
            recompute=bool(environment_switch("FLASH_ATTENTION_RECOMPUTE")),
            fast_softmax=bool(environment_switch("FLASH_ATTENTION_FAST_SOFTMAX")),
        )
