"""What a transducer asks of the card, counted."""

import numpy as np
import pytest
from simulated_gaudi.card import watch
from simulated_gaudi.settings import is_lazy

from optimum_gaudi import Transcriber

from ...hardware.helpers import UNGRAPHED
from ...helpers import assert_close, finetune, logged_losses, write_corpus
from ...transducers import KINDS, needs_transducers, write_transducer

pytestmark = needs_transducers
GRAPH = "capture" if is_lazy() else "dynamo_graph"


@pytest.mark.parametrize("kind", KINDS)
def test_any_length_and_any_hotwords_capture_nothing_and_give_the_cpus_words(kind, tmp_path):
    model, options = write_transducer(tmp_path, kind), {"batch_size": 2, "window_seconds": 2, "dtype": "float32"}
    card, host = (Transcriber.from_pretrained(model, device=on, **options) for on in ("hpu", "cpu"))
    audio = [np.random.default_rng(n).normal(0, 0.1, n) for n in (9000, 2777, 121_000, 16_000, 30_000, 100, 20_000)]
    card(audio[::-1])
    for hotwords in ([], ["dab", "dd ab"], ["cabd"]):
        with watch() as later:
            results = card.transcribe(audio, hotwords=hotwords)
        assert not any(later[name] for name in (GRAPH, "recipe", "uncaptured", "fallback", "host_draw"))
        assert 0 < later["host_read"] <= card._pipeline.batcher.usage.counts.steps / 8
        for actual, expected in zip(results, host.transcribe(audio, hotwords=hotwords), strict=True):
            assert [word[:3] for word in actual.words] == [word[:3] for word in expected.words]


@pytest.mark.parametrize("kind", KINDS)
def test_finetuning_steps_never_touch_the_host_and_have_the_cpus_losses(kind, tmp_path, steps, caplog):
    corpus = write_corpus(tmp_path / "data", ["a", "bb", "ccc d", "d a cab dab abcd"] * 3, test_clips=4)
    model = write_transducer(tmp_path / "model", kind, encoder={"subsampling_factor": 4})
    flags = {"max_steps": 4, "max_graphs": 1, "save_strategy": "no", "logging_steps": 4, "mask_time_prob": 0}
    results = finetune(model, corpus, tmp_path / "card", "hpu", **flags)
    assert not any(
        step[name] for step in steps[:4] for name in ("host_read", "host_draw", "mask_write", "fallback", GRAPH)
    )
    assert "after warm-up" not in caplog.text and not any(step["recipe"] for step in steps[2:4])
    assert results["eval_wer"] == finetune(model, corpus, tmp_path / "host", **flags)["eval_wer"]
    assert_close(*(logged_losses(tmp_path / each) for each in ("card", "host")), 1e-3)


def test_it_trains_and_decodes_in_bf16(tmp_path, steps):
    corpus, model = write_corpus(tmp_path / "data", ["a", "bb"] * 3, test_clips=2), write_transducer(tmp_path / "model")
    flags = {"bf16": True, "lora_rank": 2, "max_graphs": 1, "save_strategy": "no"} | ({} if is_lazy() else UNGRAPHED)
    with watch() as run:
        assert finetune(model, corpus, tmp_path / "out", "hpu", **flags)["eval_loss"] > 0
        result = Transcriber.from_pretrained(tmp_path / "out", hotwords="dab").transcribe(corpus / "clip01.wav")
    assert run["fallback"] == 0 and result.duration == 0.2
