"""Finding Intel's PyTorch bridge and its optional parts."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ...errors import UsageError, first_line


def bridge(submodule: str) -> Any:
    """A module under `habana_frameworks.torch`. The first import loads the bridge and fixes its mode."""
    try:
        return import_module(f"habana_frameworks.torch.{submodule}")
    except AssertionError as error:  # How it refuses a torch that it was not built for, and lazy mode on a public one.
        raise UsageError(
            f"The Gaudi bridge does not load ({first_line(error)}). Use the torch of Intel's Gaudi image."
        ) from error


def card_is_present() -> bool:
    """Whether a card can be used. Does not initialise it."""
    if find_spec("habana_frameworks") is None or find_spec("habana_frameworks.torch") is None:
        return False
    return bool(bridge("hpu").is_available())


def find_kernel(submodule: str, name: str) -> Any | None:
    """A fused kernel from `hpex`, or None where this release of the bridge lacks it."""
    try:
        return getattr(bridge(f"hpex.{submodule}"), name, None)
    except ImportError:
        return None
