import gc
import subprocess
import sys

import pytest

from optimum_gaudi.cli import main

from ..helpers import ROOT

PROGRAM = """
import gc, sys
from optimum_gaudi.cli import main
early = []
gc.callbacks.append(lambda *_: early.append("torch" in sys.modules and "optimum_gaudi.checkpoints" not in sys.modules))
assert main(["check", sys.argv[1]]) == 0
torch_is_frozen = not any(each is sys.modules["torch"] for each in gc.get_objects())
print(gc.isenabled(), torch_is_frozen, any(early))
"""


@pytest.mark.slow
def test_the_collector_passes_over_the_imports_and_then_runs_again(corpus):
    result = subprocess.run([sys.executable, "-c", PROGRAM, corpus], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.split()[-3:] == ["True", "True", "False"], result.stderr


def test_a_calling_programs_objects_stay_collectable(corpus):
    frozen = gc.get_freeze_count()
    assert main(["check", str(corpus)]) == 0
    assert gc.isenabled() and gc.get_freeze_count() <= frozen
