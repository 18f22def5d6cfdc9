import re
import subprocess
import sys

import pytest

from optimum_gaudi.cli import main
from optimum_gaudi.cli.finetune import SUMMARIES

from ..helpers import ROOT


@pytest.mark.parametrize("command", SUMMARIES)
def test_the_main_flags_all_exist(command, capsys):
    assert main([command, "--help"]) == 0
    brief = set(re.findall(r"--\w+", capsys.readouterr().out)) - {"--help_all"}
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help_all"])
    assert len(brief) > 25 and brief < set(re.findall(r"--\w+", capsys.readouterr().out))


@pytest.mark.parametrize("command", [[], ["finetune"], ["transcribe"], ["check"], ["benchmark"]], ids=str)
def test_help_imports_no_torch(command):
    words = [sys.executable, "-X", "importtime", "-m", "optimum_gaudi", *command, "--help"]
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("usage:") and "argparse" in result.stderr and " torch" not in result.stderr
