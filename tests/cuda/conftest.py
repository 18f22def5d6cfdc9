"""Tests for an NVIDIA GPU. Without one they skip."""

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu_in_full_precision(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def replays(monkeypatch):
    """Grows with each replay of a CUDA graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(id(graph)), replay(graph))[1])
    return seen
