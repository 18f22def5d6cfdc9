"""Starting processes that see the simulated card.

It needs a process of its own: the bridge's mode is fixed at import, and transformers patches torch once it sees a card.
"""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from torch.utils import backend_registration

from ..helpers import ROOT

SITE = Path(__file__).parent / "site"


def require_simulator():
    if find_spec("habana_frameworks"):
        pytest.skip("the real Gaudi bridge is installed")
    if shutil.which("g++") is None:
        obstacle = "the simulated card needs g++"
    elif not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        obstacle = "the simulated card needs torch 2.10 or later"
    else:
        return
    (pytest.fail if os.environ.get("CI") else pytest.skip)(obstacle)


def run_on_card(*words, mode=None, check=True, **variables):
    """Run `python WORDS...` beside the simulated card, in "lazy" or "eager" mode or with the variable unset."""
    require_simulator()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PT_HPU_")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    if "PYTEST_XDIST_WORKER" in os.environ:
        environment["OMP_NUM_THREADS"] = "1"
    if mode is not None:
        environment["PT_HPU_LAZY_MODE"] = {"lazy": "1", "eager": "0"}[mode]
    command = [sys.executable, *map(str, words)]
    result = subprocess.run(command, cwd=ROOT, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0 or not check, result.stdout[-8000:] + result.stderr[-8000:]
    return result
