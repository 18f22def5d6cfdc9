import pytest

from ...whisper import write_whisper


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    """With a window of 10 s."""
    return write_whisper(tmp_path_factory.mktemp("whisper"), seconds=10, max_target_positions=120)
