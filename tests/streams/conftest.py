import pytest

from optimum_gaudi.training.batches.planned import PlannedBatches

from ..processes import Noted
from ..shards.conftest import s3, server  # noqa: F401
from .corpora import noting


@pytest.fixture
def seen(monkeypatch):
    """Of each training batch: its shape, and its clips' ids."""
    monkeypatch.setattr(PlannedBatches, "for_training", noting(noted := Noted()))
    return noted
