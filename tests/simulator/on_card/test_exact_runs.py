"""A run's weights do not depend on interruptions, on warm-up, or on when a parameter starts to train."""

import shutil

import pytest
import torch
from habana_frameworks.torch.hpex.optimizers import FusedAdamW
from simulated_gaudi.card import watch
from simulated_gaudi.settings import is_lazy
from transformers import TrainerCallback

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments, restore_transformers

from ...helpers import RANDOMNESS, assert_close, examples, finetune, pad_examples, stock_model, weights
from .test_trainer import trainer_for

GRAPH = "capture" if is_lazy() else "dynamo_graph"


def new_model(**options):
    restore_transformers()
    return stock_model(**options)


def state_of(trainer):
    return {name: value.cpu() for name, value in trainer.model.state_dict().items()}


def test_neither_resuming_nor_warm_up_changes_a_random_run(checkpoint, corpus, tmp_path, monkeypatch):
    flags = RANDOMNESS | {"max_steps": 5, "save_steps": 3, "learning_rate": 1e-2, "do_train": True, "max_graphs": 1}
    flags |= {"gradient_accumulation_steps": 2}
    with watch() as run:
        finetune(checkpoint, corpus, tmp_path, "hpu", **flags)
    unbroken = weights(tmp_path)
    assert run[GRAPH] == 1
    finetune(checkpoint, corpus, tmp_path, "hpu", resume_from_checkpoint=tmp_path / "checkpoint-3", **flags)
    assert_close(weights(tmp_path), unbroken, 0)
    monkeypatch.setattr("optimum_gaudi.training.batches.planned.PlannedBatches.warm_up", lambda *_: None)
    finetune(checkpoint, corpus, tmp_path / "cold", "hpu", **flags)
    assert_close(weights(tmp_path / "cold"), unbroken, 0)


def test_a_callers_run_which_has_no_warm_up_resumes_exactly_and_draws_afresh_in_each_step(tmp_path):
    def train(resume=None):
        options = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-7, "report_to": "none"}
        model = new_model(**RANDOMNESS)
        args = GaudiTrainingArguments(str(tmp_path), per_device_train_batch_size=1, bf16=False, **options)
        trainer = GaudiTrainer(model, None, args, pad_examples, examples([6000]))
        trainer.train(resume)
        return state_of(trainer), [row["loss"] for row in trainer.state.log_history if "loss" in row]

    unbroken, losses = train()
    assert len({round(loss, 2) for loss in losses}) == 4
    assert_close(train(tmp_path / "checkpoint-2"), (unbroken, losses), 0)


def head_first(tmp_path, fused, **options):
    """Epsilon is too small to explain any difference."""
    options = {"max_steps": 36, "head_only_steps": 30, "adam_epsilon": 1e-12, "weight_decay": 0.01} | options
    options |= {"learning_rate": 1e-3, "bf16": False, "per_device_train_batch_size": 2, "use_fused_adam": fused}
    return trainer_for(tmp_path, new_model(), **options)


def changes(trainer):
    """Without the keys' bias, whose gradient is rounding noise, which Adam scales up."""
    start = new_model().state_dict()
    return {name: (value - start[name]) / 1e-3 for name, value in state_of(trainer).items() if "k_proj.b" not in name}


@pytest.fixture(scope="module")
def torchs_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    trainer = head_first(folder, False, save_strategy="steps", save_steps=11)
    trainer.train()
    assert type(trainer.optimizer.optimizer) is torch.optim.AdamW
    return folder, changes(trainer)


@pytest.mark.parametrize("whose", ["ours", "the caller's"])
def test_after_a_head_only_phase_the_fused_optimizer_takes_torchs_steps(tmp_path, torchs_run, whose):
    trainer = head_first(tmp_path, True)
    if whose != "ours":
        groups = head_first(tmp_path, False)
        groups.model = trainer.model
        groups = [
            {key: each[key] for key in ("params", "weight_decay")} for each in groups.create_optimizer().param_groups
        ]
        trainer.optimizer = FusedAdamW(groups, eps=1e-12)
    with watch() as run:
        trainer.train()
    assert run["FusedAdamW"] == 36
    assert_close(changes(trainer), torchs_run[1], 5e-3)


def test_a_parameter_that_a_callback_unfreezes_takes_torchs_steps(tmp_path):
    class Unfreeze(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.base_model.requires_grad_(state.global_step >= 8)

    results = []
    for fused in (False, True):
        trainer = head_first(tmp_path, fused, head_only_steps=0, max_steps=11)
        trainer.create_optimizer()
        trainer.model.base_model.requires_grad_(False)
        trainer.add_callback(Unfreeze)
        trainer.train()
        results.append(changes(trainer))
    assert_close(*results, 5e-3)


@pytest.mark.parametrize("step", [22, 33])
@pytest.mark.parametrize(("saved_by", "fused"), [("torch", True), ("fused", True), ("fused", False)])
def test_an_optimizer_state_with_counts_per_group_or_per_parameter_resumes_with_either(
    tmp_path, torchs_run, step, saved_by, fused
):
    checkpoint = shutil.copytree(torchs_run[0] / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    if saved_by == "fused":  # As the bridge's own class leaves it.
        state = torch.load(checkpoint / "optimizer.pt", map_location="cpu")
        kept = ("params", "lr", "initial_lr", "betas", "eps", "weight_decay")
        own = {"step": step, "bias_correction": True}
        state["param_groups"] = [{key: group[key] for key in kept} | own for group in state["param_groups"]]
        state["state"] = {index: moments | {"step": 0} for index, moments in state["state"].items()}
        torch.save(state, checkpoint / "optimizer.pt")
        (checkpoint / "gaudi_checkpoint.json").unlink()  # It lists the files' sizes.
    trainer = head_first(tmp_path, fused)
    trainer.train(checkpoint)
    assert_close(changes(trainer), torchs_run[1], 5e-3)
