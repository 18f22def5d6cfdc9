"""Helpers for scripts."""

import os
import warnings

from packaging.version import Version

from .version import __version__

__all__ = ["check_min_version", "set_seed", "warn0"]


def check_min_version(min_version: str) -> None:
    """Raise ImportError unless this package is at least `min_version`."""
    if Version(__version__) < Version(min_version):
        raise ImportError(
            f"This script needs optimum_gaudi {min_version} or later, but {__version__} is installed. "
            "Upgrade the package, or take the script from the release that you have."
        )


def set_seed(seed: int) -> None:
    """Seed Python, NumPy, torch and every device, a Gaudi card included."""
    import transformers  # Late: scripts import this module before they set the bridge's mode.

    transformers.set_seed(seed)


def warn0(message: str, category: type[Warning] = UserWarning) -> None:
    """`warnings.warn`, in the first process only."""
    if os.environ.get("RANK", "0") == "0":
        warnings.warn(message, category, stacklevel=2)
