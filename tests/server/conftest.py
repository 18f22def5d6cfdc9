import pytest

from ..whisper import write_whisper
from .servers import serving


@pytest.fixture(scope="session")
def tiny_whisper(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"), untimed=False, seconds=2, init_std=0.3)


@pytest.fixture(scope="module")
def ctc(checkpoint, tmp_path_factory):
    with serving(checkpoint, tmp_path_factory.mktemp("server"), "--window_seconds", 4) as client:
        yield client


@pytest.fixture(scope="module")
def whisper(tiny_whisper, tmp_path_factory):
    with serving(tiny_whisper, tmp_path_factory.mktemp("server"), "--temperature", 0, 0.5) as client:
        yield client
