"""Tests for any Gaudi card. Without a real one they skip here, and run on the simulated card instead."""

import pytest

from optimum_gaudi.backends import card_is_present, select_backend


@pytest.fixture(autouse=True)
def backend():
    if not card_is_present():
        pytest.skip("needs a Gaudi card")
    return select_backend("hpu")
