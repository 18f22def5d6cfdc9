"""What the package asks of the card, counted."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from simulated_gaudi.card import watch
from simulated_gaudi.settings import is_lazy

from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main

from ...hardware.helpers import on_card
from ...helpers import RANDOMNESS, finetune, model_pair, random_batch, stock_model

GRAPH = "capture" if is_lazy() else "dynamo_graph"


def test_training_steps_never_touch_the_host_and_each_shape_is_captured_once(checkpoint, corpus, tmp_path, steps):
    with watch() as run:
        results = finetune(
            checkpoint,
            corpus,
            tmp_path,
            "hpu",
            bf16=True,
            max_steps=12,
            do_train=True,
            save_strategy="no",
            **RANDOMNESS,
        )
    assert np.isfinite(results["train_loss"])
    assert (run[GRAPH], run["uncaptured"], run["fallback"], run["mark_step in eager mode"]) == (2, 0, 0, 0)
    expected = Counter({"FusedSDPA": 2, "FusedSDPA none": 2, "CTCLoss": 1, "FusedAdamW": 1, "FusedClipNorm": 1})
    # One mark after backward and one after the step; the optimizer and the clipping make the others.
    expected += Counter({"replay": 1, "mark_step": 2 + 3 + 2} if is_lazy() else {})
    # The optimizer's own recipes, which no shape changes: those that create its state, then those that use it.
    del steps[0]["recipe"], steps[1]["recipe"]
    assert [+step for step in steps] == [expected] * 12


def test_the_same_counters_catch_stock_wav2vec2():
    model, batch = stock_model(**RANDOMNESS).train().to("hpu"), on_card(random_batch([6000, 4000]))
    batch["attention_mask"] = batch["attention_mask"].int()
    with watch() as step, pytest.MonkeyPatch.context() as patch:
        patch.setattr("simulated_gaudi.card.card.strict", False)
        model(**batch)
    assert min(step["host_read"], step["host_draw"], step["mask_write"]) > 0


def test_a_transcriber_captures_nothing_for_new_clips_of_similar_lengths(checkpoint):
    transcribe = Transcriber.from_pretrained(checkpoint, batch_size=2)
    assert transcribe.model.dtype == torch.bfloat16
    with watch() as first:
        transcribe([np.random.randn(n) for n in (9000, 15_000, 29_000, 31_000)])
    with watch() as second:
        transcribe([np.random.randn(n) for n in (30_000, 700, 28_500)])
    assert (first[GRAPH], second[GRAPH], second["recipe"], second["host_read"]) == (
        2,
        0,
        0,
        4,
    )  # Tokens and confidences.


@pytest.mark.parametrize(
    ("variables", "training", "inference"),
    [
        ({}, "FusedSDPA none", "FusedSDPA none"),
        ({"FLASH_ATTENTION_RECOMPUTE": "1"}, "FusedSDPA none, recompute", "FusedSDPA none, recompute"),
        ({"FLASH_ATTENTION_FAST_SOFTMAX": "1"}, "FusedSDPA none", "FusedSDPA fast"),
        ({"USE_FLASH_ATTENTION": "0"}, None, None),
    ],
)
def test_the_attention_variables_reach_the_kernel(monkeypatch, variables, training, inference):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    model, batch = model_pair()[1].to("hpu"), on_card(random_batch([2000, 3000]))
    for is_training, variant in ((True, training), (False, inference)):
        with watch() as seen, torch.set_grad_enabled(is_training):
            model.train(is_training)(**batch)
        assert [name for name in seen if name.startswith("FusedSDPA ")] == ([variant] if variant else [])


def test_a_bad_label_id_that_is_already_on_the_card_gives_nan_not_a_wrong_loss():
    batch = random_batch([2000, 3000])
    batch["labels"][0, 0] = 99
    assert model_pair()[1].to("hpu")(**on_card(batch)).loss.isnan()


@pytest.mark.skipif(not is_lazy(), reason="once is enough")
def test_the_benchmark_runs_on_a_card(checkpoint, corpus, monkeypatch, capsys):
    monkeypatch.setattr("optimum_gaudi.tools.benchmark.rounds.matmul_peak", lambda *_: 1e9)
    monkeypatch.setattr("simulated_gaudi.card.card.strict", False)  # Stock does much that is unverified.
    sizes = ["--clips=2", "--steps=1", "--rounds=1", "--batch_size=2", "--contenders", "gaudi", "random", "stock fp32"]
    assert main(["benchmark", str(corpus), f"--model={checkpoint}", "--json", *sizes]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "GAUDI2" in report["machine"]["device"]
    assert report["absent"] == {"optimum_gaudi int8": "it is measured on a CPU only"}
    assert [len(report[phase]["contenders"]) for phase in ("transcription", "training")] == [3, 2]
