"""GaudiTrainer's work on a card: warm-up, graphs, fused kernels and counters."""

import gc
import json
import re

import pytest
import torch
from simulated_gaudi.card import UnverifiedError, card, host_random_state, watch
from simulated_gaudi.settings import is_lazy
from transformers import SEWForSequenceClassification, TrainerCallback

from optimum_gaudi import GaudiConfig, GaudiTrainer, GaudiTrainingArguments
from optimum_gaudi.cli import main
from optimum_gaudi.errors import UsageError
from optimum_gaudi.training.batches.planned import PlannedBatches

from ...cli.test_safe_defaults import corpus_of
from ...hardware.helpers import UNGRAPHED, best_runner, on_card
from ...helpers import (
    RANDOMNESS,
    assert_close,
    examples,
    finetune,
    finetune_command,
    gradients,
    model_pair,
    pad_examples,
    random_batch,
    stock_model,
    write_corpus,
)
from ...streams import corpora

lazy = pytest.mark.skipif(not is_lazy(), reason="about HPU graphs")
# Compiling takes seconds for each shape, and these tests are about something else.
FAST = {} if is_lazy() else UNGRAPHED


def trainer_for(tmp_path, model, config=None, dataset=None, **options):
    args = GaudiTrainingArguments(str(tmp_path), **{"report_to": "none", "save_strategy": "no"} | FAST | options)
    dataset = dataset or examples([4000, 3000])
    return GaudiTrainer(model, config, args, pad_examples, dataset, dataset)


def test_warm_up_goes_from_the_largest_shape_and_changes_nothing(checkpoint, corpus, tmp_path, monkeypatch, caplog):
    warm_up, states = PlannedBatches.warm_up, []

    def snapshot(trainer):
        weights = {name: value.cpu().clone() for name, value in trainer.model.state_dict().items()}
        rest = gradients(trainer.model), len(trainer.optimizer.state), trainer.lr_scheduler.last_epoch
        states.append((weights, *rest, card.generator.get_state(), host_random_state()))

    def watched(batches, *args):
        snapshot(batches.trainer)
        warm_up(batches, *args)
        snapshot(batches.trainer)

    monkeypatch.setattr(PlannedBatches, "warm_up", watched)
    finetune(checkpoint, corpus, tmp_path, "hpu", max_graphs=3, **RANDOMNESS | FAST)
    assert_close(*states, 0)
    widths = re.findall(r"Warmed up training on 4 x (\d+) samples in .* GB in use", caplog.text)
    assert list(map(int, widths)) == sorted(set(map(int, widths)), reverse=True) and len(widths) == 3
    assert caplog.text.count("Warmed up inference") == 1


@lazy
def test_the_graph_cache_holds_the_whole_plan_or_the_plan_shrinks(checkpoint, tmp_path):
    corpus = write_corpus(tmp_path / "corpus", [("abcd" * 4)[:n] for n in range(1, 14)], 0)
    flags = {"max_graphs": None, "per_device_train_batch_size": 1, "max_steps": 13}
    for name, limit, expected in (("all", {"max_graphs": 13}, 13), ("few", {"max_hpu_graphs": 2}, 2)):
        with watch() as run:
            finetune(checkpoint, corpus, tmp_path / name, "hpu", **flags | limit)
        assert (run["capture"], run["uncaptured"]) == (expected, 0)


def test_a_shape_after_warm_up_or_beyond_the_cache_is_named_once(caplog):
    runner = best_runner(model_pair()[1], max_graphs=2, compiled=False)
    with torch.no_grad():
        with runner.warming_up(training=False):
            runner(**on_card(random_batch([2000])))
        for samples in (2000, 3000, 3000, 4000):
            runner(**on_card(random_batch([samples])))
    late, beyond = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "new inference shape after warm-up: input_values [1, 3000]" in late
    assert "input_values [1, 4000]" in beyond and ("graphs are taken" in beyond) == is_lazy()


def test_unfreezing_in_mid_run_captures_anew(tmp_path):
    class Unfreeze(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.requires_grad_(True)

    weights = []
    for model, options in zip((stock_model(), stock_model()), ({"use_cpu": True}, {}), strict=True):
        model.freeze_base_model()
        trainer = trainer_for(tmp_path, model, max_steps=3, bf16=False, **options)
        trainer.optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        trainer.add_callback(Unfreeze)
        with watch() as run:
            trainer.train()
        weights.append({name: value.cpu() for name, value in model.state_dict().items()})
    assert_close(*weights)
    assert run["capture"] == 2 * is_lazy()


@lazy
def test_gradient_checkpointing_is_kept_out_of_graphs_where_its_dropout_would_be_wrong(tmp_path, caplog):
    _, model = model_pair(hidden_dropout=0.5)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with pytest.raises(UnverifiedError, match="random state"):
        best_runner(model.train())(**on_card(random_batch([2000])))
    with pytest.raises(UsageError, match="gradient checkpointing"):
        trainer_for(tmp_path, model, use_hpu_graphs_for_training=True)
    with watch() as run:
        trainer_for(tmp_path, model, max_steps=1).train()
    assert run["capture"] == 0
    assert "use_hpu_graphs_for_training is off: gradient checkpointing" in caplog.text


def test_a_model_without_a_port_runs_without_graphs_and_says_so(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(card, "strict", False)
    model, dataset = (
        stock_model(SEWForSequenceClassification, conv_kernel=[3] * 7, conv_stride=[2] * 7),
        [{"input_values": torch.randn(2000), "labels": 1}],
    )
    args = GaudiTrainingArguments(str(tmp_path), max_steps=1, report_to="none")
    assert GaudiTrainer(model, args=args, train_dataset=dataset).train().training_loss > 0
    assert "is off: SEWForSequenceClassification has no static port" in caplog.text


@pytest.mark.parametrize(
    ("config", "flags", "unused"),
    [
        (None, {}, set()),
        (None, {"use_fused_adam": False, "use_fused_ctc": False}, {"FusedAdamW", "CTCLoss"}),
        (None, {"use_fused_clip_norm": False, "attn_implementation": "sdpa"}, {"FusedClipNorm", "FusedSDPA"}),
        (None, {"optim": "adamw_torch", "attn_implementation": "eager"}, {"FusedAdamW", "FusedSDPA"}),
        (GaudiConfig(), {}, {"FusedAdamW", "FusedClipNorm"}),
        (GaudiConfig(use_fused_adam=True), {"optim": "sgd", "use_fused_clip_norm": True}, set()),
    ],
)
def test_every_fused_kernel_is_on_by_default_and_can_be_switched_off(tmp_path, caplog, config, flags, unused):
    with watch() as run:
        trainer_for(tmp_path, stock_model(), config, max_steps=2, **flags).train()
    assert {name for name in ("FusedAdamW", "FusedClipNorm", "FusedSDPA", "CTCLoss") if not run[name]} == unused
    assert ("optimizer: FusedAdamW" in caplog.text) == ("FusedAdamW" not in unused)
    assert run["fallback"] == 0


def test_flags_reach_the_bridge(tmp_path):
    flags = {"flash_attention_recompute": True, "flash_attention_fast_softmax": True, "pipelining_fwd_bwd": True}
    model = stock_model()
    trainer = trainer_for(tmp_path, model, GaudiConfig(), max_steps=1, **flags)
    with watch() as training:
        trainer.train()
    with watch() as evaluation:
        trainer.evaluate()
    assert training["FusedSDPA none, recompute"] == training["FusedSDPA"] > 0
    assert evaluation["FusedSDPA fast, recompute"] == evaluation["FusedSDPA"] > 0
    assert training["mark_step"] == (3 + 2) * is_lazy()  # Two are around the capture.


@pytest.mark.parametrize("graphs", [False, True])
def test_dynamic_shapes_are_on_or_the_log_says_why_not(tmp_path, caplog, graphs):
    config = GaudiConfig(use_dynamic_shapes=True)
    trainer_for(tmp_path, stock_model(), config, max_steps=1, **({} if graphs else UNGRAPHED)).train()
    is_on = is_lazy() and not graphs
    assert torch.hpu.get_dynamic_shape_status() == is_on
    assert caplog.text.count("use_dynamic_shapes has no effect") == (not is_on)
    torch.hpu.disable_dynamic_shape()


def test_an_empty_parameter_group_never_reaches_fused_adamw(tmp_path):
    model = stock_model().requires_grad_(False)
    model.lm_head.bias.requires_grad_()
    trainer = trainer_for(tmp_path, model, max_steps=1)
    trainer.train()
    assert [len(group["params"]) for group in trainer.optimizer.param_groups] == [1]


def test_the_log_has_the_cards_counters_and_the_profiler_writes_traces(checkpoint, corpus, tmp_path):
    flags = {"profiling_warmup_steps": 1, "profiling_steps": 1, "profiling_steps_eval": 1, "logging_steps": 1}
    with watch() as run:
        finetune(checkpoint, corpus, tmp_path, "hpu", max_steps=4, **flags | FAST)
    assert run["trace"] == 2
    entries = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]
    assert entries[0]["graph_compilations"] > 0
    assert {(entry["total_memory_available (GB)"], entry["cpu_fallbacks"]) for entry in entries} == {
        (96, card.fallbacks.total())
    }
    assert {"memory_allocated (GB)", "max_memory_allocated (GB)"} < set(entries[0])
    for phase in ("train", "eval"):
        (trace,) = (tmp_path / "hpu_profile" / phase).iterdir()
        assert "aten::" in trace.read_text()


def test_running_out_of_memory_names_the_flags_that_help(checkpoint, corpus, tmp_path, capsys):
    gc.collect()
    torch.ops.simulated_gaudi.limit_memory(torch.hpu.memory_allocated() + 300_000)
    try:
        assert main(finetune_command(checkpoint, corpus, tmp_path, **FAST)) == 2
    finally:
        torch.ops.simulated_gaudi.limit_memory(2**62)
    line = capsys.readouterr().err.splitlines()[-1]
    assert "ran out of memory" in line and "--per_device_train_batch_size" in line
    assert ("--max_graphs" in line) == is_lazy()


def test_running_out_of_scratch_memory_is_recognised_too(checkpoint, corpus, monkeypatch, capsys):
    monkeypatch.setattr(card, "workspace", 0)
    monkeypatch.setattr(card, "queue", [])
    assert main(["transcribe", str(corpus / "clip00.wav"), f"--model={checkpoint}", "--dtype=float32"]) == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert "ran out of memory" in line and "workspace Allocation" in line and "--batch_size" in line


def test_a_callers_ragged_batches_meet_a_bounded_set_of_shapes(tmp_path):
    dataset = examples(torch.randint(1000, 40_000, (41,)).tolist())
    trainer = trainer_for(tmp_path, stock_model(), dataset=dataset, per_device_train_batch_size=2, num_train_epochs=1)
    shapes = set()
    trainer.model.wav2vec2.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape))
    with watch() as run:
        trainer.train()
    assert {rows for rows, _ in shapes} == {2}
    assert len({width for _, width in shapes} - {16_000, 24_000, 32_000, 48_000}) <= 1
    assert run["uncaptured"] == 0 and run["capture"] <= len(shapes) + 1


def test_a_custom_loss_sees_the_callers_own_batch(tmp_path, caplog):
    trainer, seen = trainer_for(tmp_path, stock_model(), max_steps=2), []
    trainer.compute_loss_func = lambda outputs, labels, **_: seen.append(outputs.logits.shape) or outputs.logits.sum()
    trainer.train()
    assert seen == [(2, 12, 32)] * 2
    assert caplog.text.count("would show in a custom loss") == 1


def test_a_resumed_run_ends_where_an_unbroken_one_does(checkpoint, corpus, tmp_path):
    flags = RANDOMNESS | UNGRAPHED | {"max_steps": 5, "save_steps": 3, "learning_rate": 1e-2, "do_train": True}
    finetune(checkpoint, corpus, tmp_path, "hpu", **flags)
    unbroken = (tmp_path / "model.safetensors").read_bytes()
    finetune(checkpoint, corpus, tmp_path, "hpu", resume_from_checkpoint=tmp_path / "checkpoint-3", **flags)
    assert (tmp_path / "model.safetensors").read_bytes() == unbroken


def test_the_test_splits_graphs_take_the_place_of_validations(checkpoint, tmp_path, caplog):
    data = corpus_of(tmp_path / "data", train=[0.5] * 4, dev=[0.4], test=[0.7])
    flags = {"eval_strategy": "steps", "eval_steps": 1, "max_graphs": 1, "save_strategy": "no"}
    with watch() as seen:
        on_card = finetune(checkpoint, data, tmp_path / "card", "hpu", mask_time_prob=0, learning_rate=0, **flags)
    assert seen["uncaptured"] == 0 and "are taken" not in caplog.text and "after warm-up" not in caplog.text
    assert on_card["eval_split"] == "test" and seen["capture" if is_lazy() else "dynamo_graph"] >= 3


def test_a_streamed_run_has_as_many_graphs_as_a_planned_one_and_makes_none_later(
    checkpoint, tmp_path, steps, monkeypatch
):
    monkeypatch.setattr("optimum_gaudi.data.streams.survey.SAMPLED", 30)
    clips, flags = corpora.rows(60), {"device": "hpu", "max_graphs": 3, "save_strategy": "no"}
    streamed = corpora.train(
        checkpoint, corpora.webdataset(tmp_path / "tars", clips, [40, 20]), tmp_path / "a", **flags
    )
    assert not any(step[name] for step in steps for name in ("capture", "dynamo_graph", "fallback", "host_read"))
    planned = corpora.train(checkpoint, corpora.files(tmp_path / "files", clips), tmp_path / "b", **flags)
    assert streamed["train_graphs"] == planned["train_graphs"] == 3
