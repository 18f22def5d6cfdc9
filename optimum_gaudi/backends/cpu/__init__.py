"""The CPU. Its faster kernels are all torch's own, and each gives way to the plain one where it does not apply."""

from .backend import CpuBackend

__all__ = ["CpuBackend"]
