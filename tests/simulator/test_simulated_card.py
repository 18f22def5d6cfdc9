"""The device tests and the commands, each on a simulated card of one kind."""

import json

import pytest

from ..helpers import RANDOMNESS, finetune_command, read_all, stock_transcripts
from . import run_on_card

COMMAND = ("-m", "optimum_gaudi")


def run_tests(*selection, **card):
    result = run_on_card("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *selection, **card)
    assert " passed" in result.stdout
    assert "needs a Gaudi card" not in result.stdout


@pytest.mark.parametrize("mode", ["lazy", "eager"])
def test_gaudi_2(mode):
    run_tests("tests/hardware", "tests/simulator/on_card", mode=mode)


@pytest.mark.parametrize(
    "card",
    [
        {"mode": "lazy", "SIMULATED_GAUDI": "GAUDI"},
        {"mode": "eager", "SIMULATED_GAUDI_MISSING": "FusedSDPA,CTCLoss"},
    ],
    ids=["first generation", "missing kernels"],
)
def test_cards_without_fused_kernels(card):
    run_tests("tests/simulator/on_card/test_without_kernels.py", **card)


@pytest.mark.parametrize(("mode", "execution"), [("lazy", "HPU graphs for"), ("eager", "torch.compile")])
def test_the_commands_choose_the_mode_before_torch_loads(checkpoint, corpus, tmp_path, mode, execution):
    flags = ["--hpu_mode", mode, "--recipe_cache_dir", tmp_path / "recipes"]
    other_mode = "eager" if mode == "lazy" else "lazy"
    command = finetune_command(checkpoint, corpus, tmp_path, num_buckets=1, **RANDOMNESS)
    trained = run_on_card(*COMMAND, *command, *flags, mode=other_mode)
    (line,) = [line for line in trained.stderr.splitlines() if "Running on" in line]
    assert f"HPU (GAUDI2, {mode} mode) in bfloat16 autocast, {execution}" in line
    assert "attention: FusedSDPA; CTC loss: fused" in line
    assert json.loads(trained.stdout)["eval_samples"] == 5

    paths = [corpus / "clip00.wav", corpus / "clip01.wav"]
    heard = run_on_card(*COMMAND, "transcribe", *paths, "--model", tmp_path, "--dtype", "float32", *flags)
    assert f"{mode} mode) in float32, {execution}" in heard.stderr
    assert [line.split("\t")[1] for line in heard.stdout.splitlines()] == stock_transcripts(tmp_path, read_all(paths))


def test_importing_the_package_initialises_no_card():
    script = (
        "from optimum_gaudi import *; adapt_transformers_to_gaudi(); import torch; print(torch.hpu.is_initialized())"
    )
    assert run_on_card("-c", script, mode="eager").stdout == "False\n"
