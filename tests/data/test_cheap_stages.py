"""Shortcuts on the host. Each must give what the long way gives."""

import itertools
import json

import numpy as np
import pytest
import soundfile
from transformers import Wav2Vec2CTCTokenizer, WhisperFeatureExtractor

from optimum_gaudi.data.audio import sndfile
from optimum_gaudi.data.audio.waveforms import load
from optimum_gaudi.data.ngrams import cache
from optimum_gaudi.data.ngrams.arpa import ArpaModel
from optimum_gaudi.data.text.subwords import writer_of
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.inference.pipelines.ctc import reading
from optimum_gaudi.models.whisper.frontend import MelWindowFrontend

from ..inference.ctc import frames


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("loudness", [0, 1e-5, 0.3])
def test_log_mel_is_the_extractors_at_any_length(bins, loudness):
    extractor = WhisperFeatureExtractor(feature_size=bins, chunk_length=1)
    lengths = [0, 1, 159, 160, 200, 8001, 15_439, 15_440, 15_441, 15_800, 16_000]
    rows = [np.random.normal(0, loudness, length).astype(np.float32) for length in lengths]
    found = MelWindowFrontend(None, extractor).collate(rows, 16_000)
    expected = extractor(rows, sampling_rate=16_000, return_attention_mask=True, return_tensors="np")
    np.testing.assert_allclose(found["input_features"], expected["input_features"], atol=1e-5)
    np.testing.assert_array_equal(found["attention_mask"], expected["attention_mask"])


@pytest.mark.parametrize(("lower", "cleans"), itertools.product([False, True], repeat=2))
def test_text_is_the_tokenizers(tmp_path, lower, cleans):
    tokens = ["<pad>", "<unk>", "|", "A", "S", "'", ".", "ΟΣ", " "]
    (tmp_path / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    tokenizer = Wav2Vec2CTCTokenizer(tmp_path / "vocab.json", do_lower_case=lower, clean_up_tokenization_spaces=cleans)
    write, draw = writer_of(tokenizer), np.random.default_rng(0)
    for _ in range(300):
        ids = [int(id) for id, _ in itertools.groupby(draw.integers(len(tokenizer) + 1, size=draw.integers(1, 9)))]
        assert write(ids) == tokenizer.decode(ids)


@pytest.mark.parametrize("tokens", [5, 300])
def test_the_likeliest_tokens_are_those_of_a_full_sort(tokens):
    expected = frames.frames_of(logits := np.random.normal(0, 3, (40, tokens)).astype(np.float32))
    found = reading.frames_of((expected.ids, expected.probabilities, logits))
    np.testing.assert_array_equal(found.choices, expected.choices)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)


@pytest.mark.parametrize(("rate", "channels"), [(16_000, 1), (44_100, 2)])
def test_only_an_mp3_of_its_encoded_size_is_not_read_through_for_its_length(tmp_path, monkeypatch, rate, channels):
    soundfile.write(path := tmp_path / "a.mp3", np.random.normal(0, 0.1, (2 * rate, channels)), rate)
    content, opened, open_track = path.read_bytes(), [], sndfile.open_track
    monkeypatch.setattr(sndfile, "open_track", lambda *args: opened.append(1) or open_track(*args))
    tagged = b"ID3\4\0\0\0\0\1\0" + bytes(128) + content + b"TAG" + bytes(125)
    for changed, seconds in ((content, 2), (tagged, 2), (content * 2, 4), (content[: len(content) // 2], 1)):
        opened.clear()
        path.write_bytes(changed)
        clip = Utterance("a", str(path))
        assert clip.duration == pytest.approx(seconds, abs=0.15) and bool(opened) == bool(clip.repairs) == (
            seconds != 2
        )


@pytest.mark.parametrize("lost", [300, 6000])
def test_damage_inside_such_an_mp3_is_reported_and_what_follows_is_heard(tmp_path, lost):
    tones = [np.sin(np.arange(seconds * 16_000) * pitch) / 3 for seconds, pitch in ((9, 0.2), (1, 0.9))]
    soundfile.write(path := tmp_path / "a.mp3", np.concatenate(tones) + np.random.normal(0, 0.01, 160_000), 16_000)
    content = path.read_bytes()
    path.write_bytes(content[:9000] + bytes(lost) + content[9000 + lost :])
    end = load(clip := Utterance("a", str(path)), 16_000)[-12_000:-4000]
    assert clip.repairs and np.abs(np.fft.rfft(end)).argmax() == pytest.approx(0.9 * 8000 / (2 * np.pi), abs=2)


def test_an_arpa_file_is_parsed_once_for_each_content(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_FEWEST_BYTES", 0)
    (path := tmp_path / "a.arpa").write_text(frames.ARPA)
    parsed, parse = [], ArpaModel._parse
    monkeypatch.setattr(ArpaModel, "_parse", lambda model: parsed.append(1) or parse(model))

    def figures():
        model = ArpaModel(path)
        triples = itertools.product(range(len(model.words)), repeat=3)
        return model.words, model.start, model.finish(()), [model.score((a, b), c) for a, b, c in triples]

    assert (expected := figures()) == figures() and len(parsed) == 1
    (kept,) = (tmp_path / "cache").rglob("ngrams-*")
    kept.write_bytes(kept.read_bytes()[:-9])
    assert figures() == expected and len(parsed) == 2 and kept.stat().st_mode & 0o077 == 0
    path.write_text(frames.ARPA.replace("-0.6", "-0.7"))
    assert figures() != expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert figures()[0] == expected[0] and len(parsed) == 4
