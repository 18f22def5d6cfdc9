"""The device tests and the commands, each on a simulated card of one kind."""

import json

import pytest
import soundfile
from transformers import Wav2Vec2Model

from optimum_gaudi import GaudiConfig

from ..helpers import RANDOMNESS, finetune_command, read_all, stock_model, stock_transcripts, tones, write_checkpoint
from . import run_on_card

ALL_KERNELS = "FusedSDPA,CTCLoss,FusedAdamW,FusedClipNorm"
SLOW_IN_LAZY_MODE = "exact_runs or main_job or family or 20_steps or benchmark or 200_requests or 40_transcribers"
SLOW_IN_LAZY_MODE += " or transducer or live_sessions or streamed"
COMMAND = ("-m", "optimum_gaudi")


def run_tests(*selection, **card):
    options = ["-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    result = run_on_card("-m", "pytest", *options, *selection, **card)
    assert " passed" in result.stdout
    assert "needs a Gaudi card" not in result.stdout
    print(result.stdout)


@pytest.mark.parametrize(
    ("mode", "selection"),
    [
        pytest.param("lazy", f"not ({SLOW_IN_LAZY_MODE})", id="lazy"),
        pytest.param("lazy", SLOW_IN_LAZY_MODE, id="lazy-runs", marks=pytest.mark.slow),
        pytest.param(
            "eager",
            "not (family or whisper or fp8 or transducer or live_sessions or streamed)",
            id="eager",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "eager",
            "family or whisper or transducer or live_sessions or streamed",
            id="eager-other-models",
            marks=pytest.mark.long,
        ),
    ],
)
def test_gaudi_2(mode, selection):
    run_tests("tests/hardware", "tests/simulator/on_card", "-k", selection, "-m", "not long", mode=mode)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["lazy", "eager"])
def test_the_main_job_with_a_published_checkpoint(speech, mode):
    run_tests("tests/simulator/on_card", "-m", "long", mode=mode)


@pytest.mark.parametrize(
    ("mode", "lack"),
    [
        pytest.param("lazy", {"SIMULATED_GAUDI": "GAUDI"}, marks=pytest.mark.slow),
        pytest.param("eager", {"SIMULATED_GAUDI_MISSING": ALL_KERNELS}, marks=pytest.mark.slow),
        pytest.param("eager", {"SIMULATED_GAUDI": "GAUDI"}, marks=pytest.mark.long),
        pytest.param("lazy", {"SIMULATED_GAUDI_MISSING": ALL_KERNELS}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_cards_without_fused_kernels(mode, lack):
    run_tests("tests/simulator/on_card/test_without_kernels.py", mode=mode, **lack)


@pytest.mark.parametrize(
    ("generation", "mode"),
    [
        pytest.param("GAUDI3", "lazy", marks=pytest.mark.slow),
        pytest.param("GAUDI2", "eager", marks=pytest.mark.slow),
        pytest.param("GAUDI3", "eager", marks=pytest.mark.long),
        pytest.param("GAUDI", "lazy", marks=pytest.mark.slow),
    ],
)
def test_fp8(generation, mode):
    """Gaudi 2 in lazy mode is part of `test_gaudi_2`."""
    files = "tests/hardware/test_fp8.py", "tests/simulator/on_card/test_fp8_steps.py"
    run_tests(*files, mode=mode, SIMULATED_GAUDI=generation)


@pytest.mark.long
def test_gaudi_3():
    run_tests("tests/hardware", "-k", "not family", mode="lazy", SIMULATED_GAUDI="GAUDI3")


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "execution"), [("lazy", "HPU graphs for"), ("eager", "torch.compile")])
def test_the_commands_choose_the_mode_before_torch_loads(checkpoint, corpus, tmp_path, mode, execution):
    flags = ["--hpu_mode", mode, "--recipe_cache_dir", tmp_path / "recipes"]
    other_mode = "eager" if mode == "lazy" else "lazy"
    command = finetune_command(checkpoint, corpus, tmp_path, max_graphs=1, **RANDOMNESS)
    trained = run_on_card(*COMMAND, *command, *flags, mode=other_mode)
    (line,) = [line for line in trained.stderr.splitlines() if "Running on" in line]
    assert f"HPU (GAUDI2, {mode} mode) in bfloat16 autocast, {execution}" in line
    assert "attention: FusedSDPA; CTC loss: fused" in line
    assert json.loads(trained.stdout)["eval_samples"] == 5

    paths = [corpus / "clip00.wav", corpus / "clip01.wav"]
    heard = run_on_card(*COMMAND, "transcribe", *paths, "--model", tmp_path, "--dtype", "float32", *flags)
    assert f"{mode} mode) in float32, {execution}" in heard.stderr
    assert [line.split("\t")[1] for line in heard.stdout.splitlines()] == stock_transcripts(tmp_path, read_all(paths))


@pytest.mark.slow
def test_importing_the_package_initialises_no_card():
    script = (
        "from optimum_gaudi import *; adapt_transformers_to_gaudi(); import torch; print(torch.hpu.is_initialized())"
    )
    assert run_on_card("-c", script, mode="eager").stdout == "False\n"


@pytest.mark.slow
def test_optimum_habanas_one_card_command_runs_on_a_local_model_corpus_and_config(tmp_path):
    stock_model(Wav2Vec2Model, feat_extract_norm="layer", do_stable_layer_norm=True).save_pretrained(
        write_checkpoint(tmp_path / "model")
    )
    for level, split in enumerate(("train-clean-100", "dev-clean", "dev-other"), 1):
        chapter = tmp_path / "LibriSpeech" / split / "1" / "2"
        chapter.mkdir(parents=True)
        texts = {f"1-2-{n}": "AB, CD!"[: 2 + n] for n in range(6 if "clean" in split else 1)}
        (chapter / "1-2.trans.txt").write_text("".join(f"{id} {text}\n" for id, text in texts.items()))
        for id, text in texts.items():
            soundfile.write(chapter / f"{id}.flac", tones(text) / level, 16_000)
    lists = {"autocast_bf16_ops": ["linear", "conv1d", "bmm"], "autocast_fp32_ops": ["layer_norm"]}
    config = GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True, use_torch_autocast=True, **lists)
    config.save_pretrained(tmp_path / "config")

    local = ["--model_name_or_path", tmp_path / "model", "--gaudi_config_name", tmp_path / "config"]
    script = ["benchmarks/librispeech_recipe.py", tmp_path / "LibriSpeech", tmp_path / "out"]
    result = run_on_card(*script, *local, "--overwrite_output_dir", "--report_to", "none")
    results = json.loads((tmp_path / "out" / "all_results.json").read_text())
    assert (results["train_samples"], results["eval_samples"], results["epoch"], results["cpu_fallbacks"]) == (
        6,
        6,
        3,
        0,
    )
    assert "HPU graphs for training and inference; attention: FusedSDPA; CTC loss: fused" in result.stderr
    assert "built 7 tokens" in result.stderr
    ours, published = result.stdout.splitlines()[-5:-3]
    assert f"{results['eval_wer']:.4f}" in ours and "0.0423" in published
    assert GaudiConfig.from_pretrained(tmp_path / "out") == config


@pytest.mark.slow
def test_autocast_lists_reach_the_bridge_or_the_error_says_how():
    script = """
import sys
from optimum_gaudi import GaudiConfig
if sys.argv[1] == "late":
    import torch
GaudiConfig(autocast_bf16_ops=["exp"], autocast_fp32_ops=["mul"]).declare_autocast_bf16_fp32_ops()
import torch
x = torch.ones(2, 2, device="hpu")
with torch.autocast("hpu", torch.bfloat16):
    print(x.exp().dtype, (x.exp() * 2).dtype, (x @ x).dtype)
"""
    expected = "torch.bfloat16 torch.float32 torch.float32\n"
    assert run_on_card("-c", script, "early", mode="eager").stdout == expected
    error = run_on_card("-c", script, "late", mode="eager", check=False).stderr.splitlines()[-1]
    remedy = dict(setting.split("=") for setting in error.partition("Start Python with ")[2].split())
    assert run_on_card("-c", script, "late", mode="eager", **remedy).stdout == expected
