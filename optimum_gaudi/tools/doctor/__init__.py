"""What this machine will use, and a self-test of it. Needs no download."""

from .checks import run_checks
from .machine import describe_machine

__all__ = ["describe_machine", "run_checks"]
