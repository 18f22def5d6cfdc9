"""What the environment asks of the simulated card. Read once, as the real bridge reads its variables."""

import os
from functools import cache

GENERATION = os.environ.get("SIMULATED_GAUDI", "GAUDI2")
"""GAUDI, GAUDI2 or GAUDI3; "none" for a bridge that finds no card."""
MISSING_KERNELS = frozenset(os.environ.get("SIMULATED_GAUDI_MISSING", "").split(","))
MEMORY = {"GAUDI": 32, "GAUDI2": 96, "GAUDI3": 128}.get(GENERATION, 0) * 2**30


@cache
def is_lazy():
    return os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"


def autoload():
    """`import torch` calls this: it loads the bridge in eager mode, and not in lazy mode."""
    eager = os.environ.get("PT_HPU_LAZY_MODE", "0") == "0"
    if os.environ.get("PT_HPU_AUTOLOAD", "1" if eager else "0") == "1":
        import habana_frameworks.torch  # noqa: F401
