"""NVIDIA GPUs: torch's own operators, and CUDA graphs on request."""

from .backend import CudaBackend, choose_gpu
from .graphs import check_graphs_on

__all__ = ["CudaBackend", "check_graphs_on", "choose_gpu"]
