import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from transformers import set_seed

from optimum_gaudi import restore_transformers

from .helpers import any_sound, write_checkpoint, write_corpus

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest tests start first, or one worker would be left alone with them."""
    items.sort(key=lambda item: item.path.name != "test_simulated_card.py")


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks through the libraries, which takes a third of a second.


@pytest.fixture(autouse=True)
def clean_slate(request, monkeypatch):
    for name in ("USE_FLASH_ATTENTION", "FLASH_ATTENTION_RECOMPUTE", "FLASH_ATTENTION_FAST_SOFTMAX", "QUANT_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    threads = torch.get_num_threads()
    if "speech" not in request.fixturenames or "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # Tiny models only lose by more, as do tests that run side by side.
    set_seed(0)
    yield
    restore_transformers()
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def speech():
    if not os.environ.get("OPTIMUM_GAUDI_SPEECH"):
        pytest.skip("set OPTIMUM_GAUDI_SPEECH to the folder of real recordings")
    return Path(os.environ["OPTIMUM_GAUDI_SPEECH"])


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(autouse=True)
def tones_are_speech(request, monkeypatch):
    """The tiny models' language is tones, in which Silero finds no voice. With real recordings it is left in place."""
    if "speech" not in request.fixturenames:
        monkeypatch.setattr("optimum_gaudi.inference.segmenters.vad.silero", lambda: any_sound)
