"""Finding Intel's PyTorch bridge and its optional parts."""

from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Any


def bridge(submodule: str) -> Any:
    """A module under `habana_frameworks.torch`. The first import loads the bridge and fixes its mode."""
    return import_module(f"habana_frameworks.torch.{submodule}")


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


def bridge_versions() -> dict[str, str]:
    return {each.name: each.version for each in distributions() if "habana" in each.name.lower()}
