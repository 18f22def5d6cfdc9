"""Intel Gaudi. The only package that imports `habana_frameworks`, and only once a card is asked for."""

from .backend import HpuBackend
from .bridge import card_is_present

__all__ = ["HpuBackend", "card_is_present"]
