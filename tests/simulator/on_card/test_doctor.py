"""Each check passes as the package is, and fails once its guard against the card's fault is taken away."""

from contextlib import nullcontext

import pytest
from habana_frameworks.torch.hpex.kernels import fp8_fused_sdpa
from simulated_gaudi.settings import is_lazy

from optimum_gaudi.backends import select_backend
from optimum_gaudi.tools.doctor import checks


def with_a_float_scale(*args, **named):
    return fp8_fused_sdpa(*args, **named | {"q_scale_s": 16.0})


@pytest.mark.parametrize("check", ["weight gradient of the first convolution", "saving the optimizer", "FP8 attention"])
def test_the_doctor_finds_what_only_a_card_can_settle(monkeypatch, check):
    if check == "saving the optimizer" and is_lazy():
        pytest.skip("lazy mode saves from the host by itself")
    backend = select_backend("hpu")
    monkeypatch.setattr(checks, "_CHECKS", [row for row in checks._CHECKS if row[0] == check])
    assert [result.status for result in checks.run_checks(backend)] == ["ok"]
    monkeypatch.setattr(backend.kernels, "has_one_channel_gradient", True)
    monkeypatch.setattr(checks, "state_on_the_host", nullcontext)
    monkeypatch.setattr("habana_frameworks.torch.hpex.kernels.fp8_fused_sdpa", with_a_float_scale)
    assert [result.status for result in checks.run_checks(backend)] == ["FAILED"]
