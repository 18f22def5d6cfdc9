"""What Whisper asks of the card, counted."""

import numpy as np
from simulated_gaudi.card import watch
from simulated_gaudi.settings import is_lazy

from optimum_gaudi import Transcriber

from ...hardware.helpers import UNGRAPHED
from ...helpers import finetune, write_corpus
from ...whisper import NOISE, write_whisper

GRAPH = "capture" if is_lazy() else "dynamo_graph"


def test_20_clips_of_unseen_lengths_capture_nothing_and_read_once_in_8_tokens(tmp_path):
    transcriber = Transcriber.from_pretrained(write_whisper(tmp_path, untimed=False), batch_size=4)
    with watch() as first:
        transcriber([np.random.randn(4000)] * 4)
    greedy = transcriber._engine._greedy
    greedy.steps = 0
    with watch() as later:
        for lengths in ([*range(500, 16_000, 900)], [777], [20_000]):
            transcriber([np.random.randn(length) for length in lengths])
    assert (first[GRAPH], later[GRAPH], later["recipe"], later["uncaptured"], later["fallback"]) == (2, 0, 0, 0, 0)
    windows = later["FusedSDPA"] // 2 - 2 * greedy.steps
    assert 0 < later["host_read"] <= greedy.steps / 8 + windows


def test_finetuning_steps_never_touch_the_host(tmp_path, steps, caplog):
    corpus = write_corpus(tmp_path / "data", ["a", "bb", "ccc d", "d a"] * 3, test_clips=4)
    flags = {"bf16": True, "max_steps": 4, "save_strategy": "no", "language": "en", "apply_spec_augment": True}
    flags |= {"generation_max_length": 5} | ({} if is_lazy() else UNGRAPHED)
    assert (
        finetune(write_whisper(tmp_path / "model", **NOISE), corpus, tmp_path / "out", "hpu", **flags)["eval_wer"] > 0
    )
    assert not any(step[name] for step in steps for name in ("host_read", "host_draw", "mask_write", "fallback", GRAPH))
    assert "after warm-up" not in caplog.text
