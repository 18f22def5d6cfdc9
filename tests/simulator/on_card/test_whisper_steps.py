"""What Whisper asks of the card, counted."""

import numpy as np
import pytest
from simulated_gaudi.card import watch
from simulated_gaudi.settings import is_lazy

from optimum_gaudi import Transcriber

from ...hardware.helpers import UNGRAPHED
from ...helpers import finetune, write_corpus
from ...inference.whisper.test_voice import audio_of
from ...test_real_speech import clips
from ...whisper import NOISE, write_whisper

GRAPH = "capture" if is_lazy() else "dynamo_graph"


def test_long_and_short_clips_with_every_option_capture_nothing_and_give_the_cpus_words(tmp_path):
    options = {"batch_size": 3, "beam_size": 2, "hotwords": "ab", "word_timestamps": True, "temperature": [0, 0.5]}
    model = write_whisper(tmp_path, untimed=False, max_target_positions=24, init_std=0.3)
    card, host = (Transcriber.from_pretrained(model, device=on, dtype="float32", **options) for on in ("hpu", "cpu"))
    audio = [np.random.default_rng(length).normal(0, 0.1, length) for length in (9000, 2777, 21_000, 16_000)]
    with watch() as first:
        card(np.zeros(100))
    with watch() as later:
        results = card.transcribe(audio)
    assert (first[GRAPH], later[GRAPH], later["recipe"], later["uncaptured"], later["fallback"]) == (6, 0, 0, 0, 0)
    usage = card._pipeline.batcher.usage
    # One for each window's language, and one for its word times.
    assert 0 < later["host_read"] <= usage.counts.steps / 8 + 2 * usage.samples / 16_000
    for actual, expected in zip(results, host.transcribe(audio), strict=True):
        assert actual.text == expected.text and [word[:3] for word in actual.words] == [w[:3] for w in expected.words]
    # More than one try of each window could take, and as many as the CPU's draws led to.
    steps = usage.counts.busy_slot_steps
    assert later["host_draw"] == 0 and 20 * usage.samples / 16_000 < steps
    assert steps == host._pipeline.batcher.usage.counts.busy_slot_steps


@pytest.mark.skipif(is_lazy(), reason="only the compiler turns a write into a copy")
def test_a_compiled_decoder_does_not_copy_its_cache(tmp_path):
    model = write_whisper(tmp_path, max_target_positions=24, init_std=0.3)
    transcriber = Transcriber.from_pretrained(model, batch_size=3, prompt="ab", temperature=0)
    transcriber(np.zeros(100))
    batch, config = transcriber._pipeline.batcher.batch, transcriber.model.config
    with watch() as seen:
        batch.run("encode", 0, transcriber._pipeline.features(np.zeros(0, np.float32)).bfloat16())
        batch.run("prefill", 0, batch.padded([1], 12))
        batch.run("step", None)
    # The search's own state is small, and is copied: less than the keys of one layer.
    assert 0 < seen["elements copied back"] < 3 * config.max_target_positions * config.d_model


def test_finetuning_steps_never_touch_the_host(tmp_path, steps, caplog):
    corpus = write_corpus(tmp_path / "data", ["a", "bb", "ccc d", "d a"] * 3, test_clips=4)
    flags = {"bf16": True, "max_steps": 4, "save_strategy": "no", "language": "en", "apply_spec_augment": True}
    flags |= {"generation_max_length": 5} | ({} if is_lazy() else UNGRAPHED)
    assert (
        finetune(write_whisper(tmp_path / "model", **NOISE), corpus, tmp_path / "out", "hpu", **flags)["eval_wer"] > 0
    )
    assert not any(step[name] for step in steps for name in ("host_read", "host_draw", "mask_write", "fallback", GRAPH))
    assert "after warm-up" not in caplog.text


@pytest.mark.long
@pytest.mark.skipif(not is_lazy(), reason="both modes fill their slots alike")
def test_an_hour_of_speech_keeps_the_slots_busy(speech):
    transcriber = Transcriber.from_pretrained("openai/whisper-base", language="en", dtype="float32")
    transcriber(np.zeros(100))
    with watch() as later:
        result = transcriber.transcribe(np.concatenate(list(map(audio_of, clips(speech / "librispeech-mp3")[0]))))
    counts = transcriber._pipeline.batcher.usage.counts
    print(counts, len(result.text.split()), "words")
    assert later[GRAPH] == later["recipe"] == 0 and counts.busy_slot_steps > 0.8 * counts.slot_steps
