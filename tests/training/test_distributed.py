"""Two real processes on loopback, with gloo."""

import contextlib
import io
import json
import os
import runpy
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import Wav2Vec2ForCTC

from optimum_gaudi.cli import main
from optimum_gaudi.training.trainer import GaudiTrainer

from ..helpers import RANDOMNESS, ROOT, assert_close, finetune, finetune_command, history, weights
from ..processes import free_port, run_processes
from .test_resume import command as resumable_command
from .test_resume import run

# Under SGD at a rate of 1, the change of a weight is its gradient.
STILL = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "mask_time_prob": 0, "max_steps": 1}
FSDP = {"fsdp": "full_shard auto_wrap"}
needs_fsdp2 = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="in older releases --fsdp needs a card"
)
needs_deepspeed = pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs deepspeed")


def command(checkpoint, corpus, output, **flags):
    return finetune_command(checkpoint, corpus, output, **{"device": "cpu", "bf16": False} | flags)


def on_two_ranks(checkpoint, corpus, output, function=run, **flags):
    assert run_processes(function, command(checkpoint, corpus, output, **flags), ranks=2) == [0, 0]
    return json.loads((output / "all_results.json").read_text())


def fsdp_flags(**config):
    layers = {"transformer_layer_cls_to_wrap": ["Wav2Vec2EncoderLayer"]}
    return FSDP | {"fsdp_config": json.dumps({"version": 2, "fsdp_version": 2} | layers | config)}


def deepspeed_flags(folder, stage):
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    config = dict.fromkeys(automatic, "auto") | {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    (folder / "deepspeed.json").write_text(json.dumps(config))
    return {"deepspeed": folder / "deepspeed.json"}


@pytest.mark.parametrize(
    ("clips", "flags"),
    [
        pytest.param(7, {"per_device_train_batch_size": 4}, marks=pytest.mark.slow),
        (7, {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}),
        (5, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "ctc_loss_reduction": "sum"}),
        (1, {"per_device_train_batch_size": 2}),
    ],
)
def test_ddp_gives_one_processs_gradients_and_scores_each_clip_once(checkpoint, corpus, tmp_path, clips, flags):
    same = STILL | {"max_train_samples": clips, "max_eval_samples": clips, "freeze_feature_encoder": False}
    if reduction := flags.get("ctc_loss_reduction"):
        same |= {"ctc_loss_reduction": reduction, "learning_rate": 0.01}
    alone = finetune(checkpoint, corpus, tmp_path / "one", per_device_train_batch_size=clips, **same)
    together = on_two_ranks(checkpoint, corpus, tmp_path / "two", per_device_eval_batch_size=2, **same | flags)
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), 1e-5)
    for name in ("train_loss", "eval_loss", "eval_cer", "eval_blank_share"):
        assert together[name] == pytest.approx(alone[name], rel=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        pytest.param({"gradient_checkpointing": True}, marks=pytest.mark.slow),
        {"gradient_checkpointing": True, "mask_time_prob": 0},
    ],
)
def test_layerdrop_needs_no_flag_under_ddp(checkpoint, corpus, tmp_path, flags):
    results = on_two_ranks(checkpoint, corpus, tmp_path, **RANDOMNESS | {"layerdrop": 0.5, "max_steps": 6} | flags)
    assert results["nonfinite_steps"] == 0 < results["train_loss"]


def run_with_a_bad_second_step_on_rank_1(words):
    compute_loss = GaudiTrainer.compute_loss

    def spoiled(trainer, *args, **kwargs):
        loss = compute_loss(trainer, *args, **kwargs)
        if trainer.model.training and (trainer.state.global_step, os.environ["RANK"]) == (1, "1"):
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss

    GaudiTrainer.compute_loss = spoiled
    run(words)


@pytest.mark.parametrize(
    "kind",
    [
        "ddp",
        pytest.param("fsdp", marks=[needs_fsdp2, pytest.mark.slow]),
        *(pytest.param(stage, marks=[needs_deepspeed, pytest.mark.slow]) for stage in (2, 3)),
    ],
)
def test_every_rank_skips_a_step_that_is_bad_on_one(checkpoint, corpus, tmp_path, kind):
    flags = {} if kind == "ddp" else fsdp_flags() if kind == "fsdp" else deepspeed_flags(tmp_path, kind)
    flags |= {"optim": "adamw_torch_fused", "learning_rate": 1e-2, "max_steps": 2, "save_steps": 1, "do_train": True}
    results = on_two_ranks(checkpoint, corpus, tmp_path, run_with_a_bad_second_step_on_rank_1, **flags)
    assert results["nonfinite_steps"] == 1
    assert_close(weights(tmp_path / "checkpoint-2"), weights(tmp_path / "checkpoint-1"), 0)


def run_and_keep_the_loaded_weights(words):
    begin = GaudiTrainer._begin

    def keep(trainer):
        whole = {name: tensor.full_tensor() for name, tensor in trainer.model.state_dict().items()}
        torch.save(whole, f"{trainer.args.output_dir}/../loaded-{os.environ['RANK']}.pt")
        begin(trainer)

    GaudiTrainer._begin = keep
    run(words)


def assert_trains_as_ddp_does(checkpoint, corpus, tmp_path, sharding, function=run):
    flags = STILL | {"learning_rate": 0.05, "layerdrop": 0.5, "max_steps": 4, "gradient_accumulation_steps": 2}
    flags |= {"per_device_train_batch_size": 2, "freeze_feature_encoder": False}
    replicated = on_two_ranks(checkpoint, corpus, tmp_path / "ddp", **flags)
    sharded = on_two_ranks(checkpoint, corpus, tmp_path / "sharded", function, **flags | sharding)
    model, report = Wav2Vec2ForCTC.from_pretrained(tmp_path / "sharded", output_loading_info=True)
    assert not any(report.values())
    assert model.config.architectures == ["Wav2Vec2ForCTC"]
    assert_close(model.state_dict(), Wav2Vec2ForCTC.from_pretrained(tmp_path / "ddp").state_dict())
    assert sharded["eval_loss"] == pytest.approx(replicated["eval_loss"], rel=1e-4)


@needs_fsdp2
@pytest.mark.slow
@pytest.mark.parametrize("ram_efficient", [False, True])
def test_fsdp2_loads_trains_with_layerdrop_and_saves_for_stock(checkpoint, corpus, tmp_path, ram_efficient):
    flags = fsdp_flags(cpu_ram_efficient_loading=ram_efficient)
    assert_trains_as_ddp_does(checkpoint, corpus, tmp_path, flags, run_and_keep_the_loaded_weights)
    for rank in (0, 1):
        assert_close(
            torch.load(tmp_path / f"loaded-{rank}.pt"), Wav2Vec2ForCTC.from_pretrained(checkpoint).state_dict(), 0
        )


@needs_deepspeed
@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_trains_with_layerdrop_and_saves_for_stock(checkpoint, corpus, tmp_path, stage):
    assert_trains_as_ddp_does(checkpoint, corpus, tmp_path, deepspeed_flags(tmp_path, stage))


@pytest.mark.parametrize(
    "kind",
    [
        "ddp",
        pytest.param("fsdp", marks=[needs_fsdp2, pytest.mark.slow]),
        *(pytest.param(stage, marks=[needs_deepspeed, pytest.mark.slow]) for stage in (2, 3)),
    ],
)
def test_sigterm_to_one_rank_stops_both_and_they_resume_exactly(checkpoint, corpus, tmp_path, kind):
    flags = {} if kind == "ddp" else fsdp_flags() if kind == "fsdp" else deepspeed_flags(tmp_path, kind)
    flags |= {"max_steps": 5, "vocabulary": "build"}
    unbroken, broken = (resumable_command(checkpoint, corpus, tmp_path / name, **flags) for name in ("a", "b"))
    assert run_processes(run, unbroken, ranks=2) == [0, 0]
    assert run_processes(run, broken, ranks=2, signal_at_batch=(signal.SIGTERM, 1, "self")) == [143, 143]
    if kind == "ddp":
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            assert main(broken) == 2
        assert "the world size has changed from 2 to 1" in errors.getvalue()
    assert run_processes(run, broken, ranks=2) == [0, 0]
    assert_close(weights(tmp_path / "b"), weights(tmp_path / "a"), 0)


def test_sharding_without_a_launcher_is_refused(checkpoint, corpus, tmp_path):
    assert run_processes(run, command(checkpoint, corpus, tmp_path, **FSDP)) == [2]


@pytest.mark.slow
def test_gaudi_spawn_runs_the_example_under_torchrun(checkpoint, corpus, tmp_path):
    spawn = [
        sys.executable,
        "examples/gaudi_spawn.py",
        "--world_size",
        "2",
        "--use_mpi",
        f"--master_port={free_port()}",
    ]
    script = ["examples/speech-recognition/run_speech_recognition_ctc.py", *command(checkpoint, corpus, tmp_path)[1:]]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(spawn + script, cwd=ROOT, env=environment, stdout=subprocess.PIPE, timeout=200, check=True)
    assert json.loads(result.stdout)["eval_samples"] == 5
    assert history(tmp_path)[-1]["epoch"] == 1


@needs_deepspeed
def test_gaudi_spawn_hands_a_hostfile_to_deepspeeds_launcher(tmp_path):
    from deepspeed.launcher.runner import parse_args

    (tmp_path / "hosts").write_text("localhost slots=2\n")
    launcher_command = runpy.run_path(str(ROOT / "examples/gaudi_spawn.py"))["launcher_command"]
    words = launcher_command(
        ["--hostfile", str(tmp_path / "hosts"), "--master_port", "7", __file__, "--world_size", "9"]
    )
    options = parse_args(words[3:])
    assert (options.hostfile, options.master_port, options.user_args) == (
        str(tmp_path / "hosts"),
        7,
        ["--world_size", "9"],
    )
