import pytest

from optimum_gaudi.cli import main

from ..cli.test_batch_jobs import decoded  # noqa: F401
from .s3 import S3


@pytest.fixture
def run(checkpoint, capsys):
    """A job's standard output, or with another `status` than 0 its standard error."""

    def run(command, *words, model=checkpoint, status=0):
        flags = [] if command in ("merge", "check") else [f"--model={model}", "--dtype=float32", "--batch_size=1"]
        capsys.readouterr()
        assert main([command, *map(str, words), *flags]) == status, capsys.readouterr().err
        return capsys.readouterr()[status == 2]

    return run


@pytest.fixture(scope="session")
def server():
    with S3() as server:
        yield server


@pytest.fixture
def s3(server, monkeypatch):
    server.reset(monkeypatch)
    return server
