"""wav2vec2-base-960h on real recordings. `pytest -s` prints the figures."""

import json
import re

import numpy as np
import pytest
import soundfile

from optimum_gaudi import Transcriber, evaluate
from optimum_gaudi.cli import main

from ...helpers import REAL_MODEL
from ...test_real_speech import clips
from ..whisper.test_voice import audio_of

pytestmark = pytest.mark.slow


def aligned(path, text, capsys, *flags):
    path.with_suffix(".txt").write_text(text)
    assert main(["align", str(path), "--model", REAL_MODEL, "--device", "cpu", *map(str, flags)]) == 0
    return json.loads(capsys.readouterr().out)["words"]


def test_word_times_are_close_to_another_aligners(speech, tmp_path, capsys):
    errors = []
    for path in (speech / "align").glob("*.flac"):
        tier = path.with_suffix(".TextGrid").read_text().partition('"words"')[2].partition('"phones"')[0]
        known = re.findall(r'([\d.]+)\s+([\d.]+)\s+"([^"]+)"', tier)
        (tmp_path / path.name).symlink_to(path)
        words = aligned(tmp_path / path.name, " ".join(word for *_, word in known), capsys)
        real = [(word, times) for word, (*times, text) in zip(words, known, strict=True) if text[0] not in "[<"]
        assert all(word["start"] is not None for word, _ in real)
        errors += [np.float64(times) - (word["start"], word["end"]) for word, times in real]
    print(len(errors), "words; mean errors of starts and ends:", means := np.abs(errors).mean(0))
    assert len(errors) > 100 and means.max() <= 0.08


@pytest.mark.long
def test_an_hour_with_a_sentence_added_and_one_removed(speech, tmp_path, capsys):
    paths, said = clips(speech / "librispeech-mp3")
    audio = list(map(audio_of, paths))
    soundfile.write(tmp_path / "hour.flac", np.concatenate(audio), 16_000)
    bounds = np.cumsum([0, *map(len, audio)]) / 16_000
    owned = [(word, n) for n, text in enumerate(said) for word in text.split() if n != 300]
    added = "THIS SENTENCE WAS NEVER READ BY ANYBODY IN THE WHOLE RECORDING".split()  # noqa: SIM905
    at = next(index for index, (_, n) in enumerate(owned) if n == 100)
    texts = [word for word, _ in owned]
    words = aligned(
        tmp_path / "hour.flac", " ".join(texts[:at] + added + texts[at:]), capsys, "--cut", tmp_path / "cut"
    )
    assert all(word["start"] is None or word["confidence"] < 0.2 for word in words[at : at + len(added)])
    pairs = zip(words[:at] + words[at + len(added) :], owned, strict=True)
    inside = [w["start"] is not None and bounds[n] <= w["start"] < w["end"] <= bounds[n + 1] for w, (_, n) in pairs]
    print(f"{np.mean(inside):.2%} of {len(inside)} words")
    assert np.mean(inside) >= 0.98


@pytest.mark.long
def test_a_trigram_model_removes_an_eighth_of_the_errors(speech):
    options = {"device": "cpu", "dtype": "float32"}
    models = [
        Transcriber.from_pretrained(REAL_MODEL, lm=lm, **options) for lm in (None, speech / "text/books-3gram.arpa.gz")
    ]
    greedy, searched = evaluate(models, speech / "librispeech")["models"]
    print([(each["wer"], each["rtfx"]) for each in (greedy, searched)])
    assert searched["wer"] <= 0.88 * greedy["wer"]
