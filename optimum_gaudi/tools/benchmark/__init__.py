"""This package beside its peers, on this machine."""

from .rounds import benchmark
from .workload import BenchmarkOptions

__all__ = ["BenchmarkOptions", "benchmark"]
