"""Freeing a graph ends whichever capture is in progress, so none may be freed during one."""

import gc
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from simulated_gaudi.card import card, watch
from simulated_gaudi.settings import is_lazy

from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main

from ...hardware.helpers import best_runner, on_card
from ...helpers import assert_close, model_pair, random_batch
from ...whisper import write_whisper

pytestmark = pytest.mark.skipif(not is_lazy(), reason="about HPU graphs")


@contextmanager
def collector_at_every_chance():
    """What exists already is set aside, which makes full collections frequent too."""
    thresholds = gc.get_threshold()
    gc.collect()
    gc.freeze()
    gc.collect()
    gc.set_threshold(1, 1, 1)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"), max_target_positions=10)


def clips(count=3):
    time = np.arange(8000) / 16_000
    return [np.sin(time * 3000 * (1 + index) ** 1.5) * np.cos(time * 9 * index) for index in range(count)]


def test_40_transcribers_that_are_built_used_and_dropped_give_the_cpus_text(checkpoint, whisper):
    def build(name, device):
        options = {"vad": False, "temperature": 0} if name == whisper else {}
        return Transcriber.from_pretrained(name, device=device, dtype="float32", batch_size=1, **options)

    expected = {name: build(name, "cpu")(clips()) for name in (checkpoint, whisper)}
    assert all(len(set(texts)) > 1 for texts in expected.values())
    wrong, held = [], []
    with collector_at_every_chance():
        for index in range(40):
            name = whisper if index % 4 == 3 else checkpoint
            transcriber = build(name, "hpu")
            # The earlier one goes at the worst moment, as it might in another thread.
            for layer in transcriber.model.modules():
                if isinstance(layer, torch.nn.LayerNorm):
                    layer.register_forward_hook(lambda *_: held.clear())
            wrong += [index] * (transcriber(clips()) != expected[name])
            held.append(transcriber)
    assert wrong == []


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("owner", ["ours", "the user's"])
def test_graphs_that_are_dropped_during_a_capture_do_not_end_it(training, owner):
    stock, ours = (model.train(training) for model in model_pair())
    with torch.set_grad_enabled(training), collector_at_every_chance():
        if owner == "ours":
            others = [best_runner(model_pair()[1].train(training))]
            others[0](**on_card(random_batch([2000])))
        else:
            others = [torch.hpu.wrap_in_hpu_graph(torch.nn.Tanh())]
            others[0](torch.ones(2).to("hpu"))
        runner = best_runner(ours)
        ours.lm_head.register_forward_pre_hook(lambda *_: others.clear())
        if owner == "ours":
            ours.lm_head.register_forward_pre_hook(lambda *_: [gc.collect()].clear())
        for seed in range(3):
            batch = random_batch([3000], seed=seed)
            assert_close(runner(**on_card(batch)).logits.cpu(), stock(**batch).logits)
    assert gc.isenabled()


def test_dropped_graphs_are_freed_at_once_without_the_collector(checkpoint, whisper):
    def transcriber(name):
        transcribe = Transcriber.from_pretrained(name)
        transcribe(clips(1))
        return transcribe

    def trained():
        runner = best_runner(model_pair()[1].train())
        runner(**on_card(random_batch([2000]))).loss.backward()
        return runner

    gc.collect()
    gc.disable()
    try:
        for build, graphs in ((lambda: transcriber(checkpoint), 1), (lambda: transcriber(whisper), 6), (trained, 2)):
            owner, memory = build(), torch.hpu.memory_allocated()
            with watch() as seen:
                del owner
            assert seen["graph freed"] == graphs and torch.hpu.memory_allocated() < memory
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt, "scratch memory"])
@pytest.mark.parametrize("phase", ["inference", "dry run", "training"])
def test_a_capture_that_fails_is_closed_and_the_next_call_is_right(phase, failure, monkeypatch):
    def fail(*_):
        if isinstance(failure, str):
            return monkeypatch.setattr(card, "workspace", 20)
        raise failure

    training = phase == "training"
    stock, ours = (model.train(training) for model in model_pair())
    runner, hook = best_runner(ours, free_intermediates=phase == "dry run"), ours.lm_head.register_forward_hook(fail)
    with torch.set_grad_enabled(training):
        with pytest.raises(RuntimeError if isinstance(failure, str) else failure) as still_held:
            runner(**on_card(random_batch([3000])))
        assert card.tape is None and not card.dry_run and still_held.tb
        hook.remove()
        monkeypatch.undo()
        for seed in range(3):
            batch = random_batch([3000], seed=seed)
            assert_close(runner(**on_card(batch)).logits.cpu(), stock(**batch).logits)


def test_inputs_of_another_dtype_get_a_graph_of_their_own():
    stock, ours = model_pair()
    runner, batch = best_runner(ours), random_batch([3000])
    with torch.no_grad():
        runner(**on_card(batch | {"input_values": batch["input_values"].bfloat16()}))
        assert_close(runner(**on_card(batch)).logits.cpu(), stock(**batch).logits)


def test_the_doctor_finds_replays_that_ignore_their_inputs(monkeypatch, capsys):
    begin = torch.hpu.HPUGraph.capture_begin

    def begin_and_lose_it(graph, dry_run=False):
        begin(graph, dry_run)
        if not torch.is_grad_enabled():
            torch.hpu.HPUGraph().reset()

    monkeypatch.setattr(torch.hpu.HPUGraph, "capture_begin", begin_and_lose_it)
    assert main(["doctor"]) == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert len(failures) == 2 and all("--no_graphs" in line for line in failures)
    assert "3 different inputs gave only 1" in failures[0] and "Whisper" in failures[1]


def test_the_doctor_finds_a_capture_that_a_dropped_graph_ends(monkeypatch, capsys):
    monkeypatch.setattr("optimum_gaudi.backends.hpu.graphs._ALIVE.add", lambda graphs: None)
    assert main(["doctor"]) == 1
    (failure,) = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert "after other graphs were dropped" in failure
