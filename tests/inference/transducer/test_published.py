"""Parakeet TDT v3 on real recordings. `pytest -s` prints the figures."""

import re
from collections import Counter
from difflib import SequenceMatcher

import numpy as np
import pytest
from transformers import AutoTokenizer

from optimum_gaudi import Transcriber
from optimum_gaudi.data.text.scoring import error_rates, normalize_text
from optimum_gaudi.inference.engine.stages import StagedBatcher

from ...helpers import finetune, read_all
from ...test_real_speech import clips
from ...transducers import Stock, needs_transducers, steps_of, stock_transducer

pytestmark = [pytest.mark.long, needs_transducers]
V3 = "nvidia/parakeet-tdt-0.6b-v3"


@pytest.fixture(scope="module")
def transcriber(speech):
    return Transcriber.from_pretrained(V3, device="cpu", dtype="float32")


def wer(said, texts):
    return error_rates(said, texts)["wer"]


def test_batched_tokens_and_durations_are_stocks_on_each_clip_alone(speech, transcriber, monkeypatch):
    audio = [each[: len(each) - n] for n, each in enumerate(read_all(clips(speech / "librispeech")[0]))]
    monkeypatch.setattr(transcriber._pipeline, "workers", 0)
    assert steps_of(transcriber, audio, monkeypatch) == list(map(Stock(V3).steps, audio))


def test_joining_the_clips_or_zeros_before_them_costs_little(speech, transcriber):
    paths, said = clips(speech / "librispeech")
    alone, joined = wer(said, transcriber(audio := read_all(paths))), transcriber(np.concatenate(audio))
    padded = wer(said, transcriber([np.pad(each, (8000, 0)) for each in audio]))
    print(f"WER {alone:.2%}; joined {wer([' '.join(said)], [joined]):.2%}; after zeros {padded:.2%}")
    assert wer([" ".join(said)], [joined]) <= alone + 0.01 and padded <= alone + 0.005
    known, owners = " ".join(said).lower().split(), [n for n, text in enumerate(said) for _ in text.split()]
    blocks = SequenceMatcher(None, known, normalize_text(joined).split(), autojunk=False).get_matching_blocks()
    assert len({owner for first, _, size in blocks for owner in owners[first : first + size]}) == 60


def test_noise_and_music_give_no_text(speech, transcriber):
    assert transcriber([*(speech / "noise").iterdir(), *(speech / "music").iterdir()]) == [""] * 6


def test_word_times_are_close_to_another_aligners(speech, transcriber):
    errors = []
    for path in (speech / "align").glob("*.flac"):
        tier = path.with_suffix(".TextGrid").read_text().partition('"words"')[2].partition('"phones"')[0]
        known, words = re.findall(r'([\d.]+)\s+([\d.]+)\s+"([^"]+)"', tier), transcriber.transcribe(path).words
        texts = [text for *_, text in known], [normalize_text(word.word) for word in words]
        for a, b, size in SequenceMatcher(None, *texts, autojunk=False).get_matching_blocks():
            errors += [np.float64(known[a + n][:2]) - words[b + n][1:3] for n in range(size)]
    print(len(errors), "words; median errors of starts and ends:", medians := np.median(np.abs(errors), 0))
    assert len(errors) > 100 and medians.max() <= 0.12


def test_hotwords_halve_the_misses_and_irrelevant_ones_cost_little(speech, transcriber, monkeypatch):
    """The encoder runs once. A rare word is one of six letters or more that up to two clips have."""
    encode, kept = StagedBatcher._encode, {}

    def encode_once(batcher, chunks):
        if (key := tuple(chunk.inputs[:9].tobytes() for chunk in chunks)) not in kept:
            kept[key] = encode(batcher, chunks)
        return kept[key]

    monkeypatch.setattr(StagedBatcher, "_encode", encode_once)
    monkeypatch.setattr(transcriber._pipeline, "workers", 0)
    paths, said = clips(speech / "librispeech-mp3")
    said, plain = list(map(normalize_text, said)), transcriber(paths)

    def missed(texts):
        return [
            x
            for one, text in zip(said, texts, strict=True)
            for x in one.split()
            if x not in normalize_text(text).split()
        ]

    counts = Counter(word for text in said for word in set(text.split()))
    rare = sorted({word for word in missed(plain) if len(word) > 5 and counts[word] < 3})
    others = {word.lower() for text in clips(speech / "librispeech")[1] for word in text.split() if len(word) > 5}
    irrelevant = np.random.default_rng(0).choice(sorted(others - set(counts)), 50, replace=False).tolist()
    misses = [sum(word in rare for word in missed(texts)) for texts in (plain, transcriber(paths, hotwords=rare))]
    rates = wer(said, plain), wer(said, transcriber(paths, hotwords=irrelevant))
    print("misses", misses, "WER", rates)
    assert 2 * misses[1] <= misses[0] and rates[1] <= rates[0] + 0.002


def test_lora_lowers_its_loss_on_the_digits(speech, tmp_path):
    flags = {"max_eval_samples": 50, "save_strategy": "no", "per_device_train_batch_size": 8, "max_steps": 40}
    before = finetune(V3, speech / "digits", tmp_path / "before", do_eval=True, **flags)
    after = finetune(V3, speech / "digits", tmp_path / "after", lora_rank=8, learning_rate=1e-3, **flags)
    print([(each["eval_loss"], each["eval_wer"]) for each in (before, after)])
    assert after["eval_loss"] < 0.7 * before["eval_loss"]


@pytest.mark.parametrize("kind", ["TDT", "RNNT"])
def test_a_small_model_learns_the_digits(speech, tmp_path, kind):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "subsampling_conv_channels": 16}
    tokenizer = AutoTokenizer.from_pretrained(V3).train_new_from_iterator(
        map(str.lower, clips(speech / "digits")[1]), 320
    )
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "decoder_hidden_size": 64}
    config = stock_transducer(kind, encoder=sizes | {"initializer_range": 0.1, "subsampling_factor": 4}).config
    config.update(tokens | {"blank_token_id": tokenizer.convert_tokens_to_ids("<blank>")})
    for part in (
        getattr(transformers, f"ParakeetFor{kind}")(config),
        tokenizer,
        transformers.ParakeetFeatureExtractor(),
    ):
        part.save_pretrained(tmp_path / "small")
    flags = {"max_steps": 1000, "learning_rate": 3e-3, "warmup_steps": 50, "per_device_train_batch_size": 16}
    flags |= {"freeze_feature_encoder": False, "max_graphs": 4, "save_strategy": "no"}
    results = finetune(tmp_path / "small", speech / "digits", tmp_path / "out", **flags)
    print(kind, "WER", results["eval_wer"])
    assert results["eval_wer"] < 0.1
