"""What the CUDA backend does without a GPU: here it stands in for the CPU's. `tests/cuda` has the rest."""

import pytest
import torch

from optimum_gaudi import Transcriber, backends


@pytest.mark.parametrize(("dtype", "may_round"), [("float32", False), ("bfloat16", True)])
def test_only_float32_switches_tf32_off(checkpoint, monkeypatch, dtype, may_round):
    monkeypatch.setitem(backends._BACKENDS, "cpu", backends.CudaBackend("cpu"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # torch's default.
    Transcriber.from_pretrained(checkpoint, device="cpu", dtype=dtype)
    assert torch.backends.cudnn.allow_tf32 is may_round
