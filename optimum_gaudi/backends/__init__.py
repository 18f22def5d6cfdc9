"""What differs per device: kernels, graph capture and step marks. No other package asks where it runs."""

import torch

from ..errors import UsageError
from .base import Backend
from .cpu import CpuBackend
from .cuda import CudaBackend
from .hpu import HpuBackend, card_is_present
from .options import KernelOptions

__all__ = ["Backend", "KernelOptions", "backend_of", "card_is_present", "select_backend"]

_CLASSES: dict[str, type[Backend]] = {"hpu": HpuBackend, "cuda": CudaBackend, "cpu": CpuBackend}
_BACKENDS: dict[str, Backend] = {}


def select_backend(device: str = "auto") -> Backend:
    """The backend for a device that the user named; "auto" prefers a Gaudi card, then CUDA."""
    if device == "auto":
        device = "hpu" if card_is_present() else "cuda" if torch.cuda.is_available() else "cpu"
    elif device not in ("hpu", "cuda", "cpu"):
        raise UsageError(f"Unknown device {device!r}. Choose auto, hpu, cuda or cpu.")
    elif device == "hpu" and not card_is_present():
        raise UsageError(
            "No Gaudi card was found: habana_frameworks is missing or sees no device. "
            "Run inside Intel's Gaudi image, or drop --device hpu and --use_habana to use this machine."
        )
    elif device == "cuda" and not torch.cuda.is_available():
        raise UsageError("This torch sees no CUDA device. Install a CUDA build of torch, or use --device cpu.")
    _create(device)
    return _BACKENDS[device]


def backend_of(tensor: torch.Tensor) -> Backend:
    """The backend of the device that holds `tensor`. Safe to call inside compiled code."""
    _create(tensor.device.type)
    return _BACKENDS[tensor.device.type]


# The compiler runs this instead of tracing it: building a backend imports kernels and queries the card.
@torch.compiler.assume_constant_result
def _create(device_type: str) -> bool:
    if device_type not in _BACKENDS:
        _BACKENDS[device_type] = _CLASSES.get(device_type, Backend)(device_type)
    return True
