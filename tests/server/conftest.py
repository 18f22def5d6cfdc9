import json

import pytest

from ..whisper import write_whisper
from .servers import serving


@pytest.fixture(scope="session")
def tiny_whisper(tmp_path_factory):
    """It writes ASCII only. Other bytes would all read as the replacement character."""
    folder = write_whisper(
        tmp_path_factory.mktemp("whisper"), untimed=False, seconds=2, init_std=0.3, max_target_positions=28
    )
    settings = json.loads((file := folder / "generation_config.json").read_text())
    settings["suppress_tokens"] += range(94, 220)
    settings["suppress_tokens"] += range(221, 256)
    file.write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def ctc(checkpoint, tmp_path_factory):
    with serving(checkpoint, tmp_path_factory.mktemp("server"), "--window_seconds", 4) as client:
        yield client


@pytest.fixture(scope="module")
def whisper(tiny_whisper, tmp_path_factory):
    with serving(tiny_whisper, tmp_path_factory.mktemp("server"), "--temperature", 0, 0.5) as client:
        yield client
