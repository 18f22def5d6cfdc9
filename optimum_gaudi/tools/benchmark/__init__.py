"""This package beside its peers, on this machine."""

from .race import benchmark
from .setting import Setting

__all__ = ["Setting", "benchmark"]
