"""wav2vec2-base-960h on real recordings. `pytest -s` prints the figures."""

import json
import re
from collections import Counter
from itertools import pairwise

import jiwer
import numpy as np
import pytest
import soundfile

from optimum_gaudi import Transcriber, evaluate
from optimum_gaudi.cli import main
from optimum_gaudi.inference.options import DecodingOptions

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
def test_hotwords_are_found_and_irrelevant_ones_cost_little(speech):
    """The model runs once. A rare word is one of six letters or more that up to two clips have."""
    paths, said = clips(speech / "librispeech-mp3")
    transcriber = Transcriber.from_pretrained(REAL_MODEL, device="cpu", dtype="float32")
    transcriber._pipeline.instead = lambda _, emissions: emissions
    emitted = transcriber.transcribe(paths)

    def heard(hotwords, lm=None):
        pipeline = transcriber._pipeline.with_options(DecodingOptions(hotwords=hotwords, lm=lm))
        return (pipeline.transcribe(each).text for each in emitted)

    def found(texts):
        return [(word, word in text.split()) for one, text in zip(said, texts, strict=True) for word in one.split()]

    greedy, counts = list(heard(None)), Counter(word for text in said for word in set(text.split()))
    missed = {word for word, is_there in found(greedy) if not is_there and len(word) > 5 and counts[word] < 3}
    recalls = [[hit for word, hit in found(texts) if word in missed] for texts in (greedy, heard(sorted(missed)))]
    others = {word for text in clips(speech / "librispeech")[1] for word in text.split() if len(word) > 5}
    irrelevant = np.random.default_rng(0).choice(sorted(others - set(counts)), 50, replace=False).tolist()
    rates = [jiwer.wer(said, list(texts)) for texts in (greedy, heard(irrelevant))]
    print(len(missed), "words; found", list(map(sum, recalls)), "of", len(recalls[0]), "times; WER", rates)
    assert np.mean(recalls[1]) > np.mean(recalls[0]) + 0.5 and rates[1] <= rates[0] + 0.002

    searched = jiwer.wer(said, list(heard(None, speech / "text/books-3gram.arpa.gz")))
    print("WER with the trigram model:", searched)
    assert searched < rates[0]


@pytest.mark.long
def test_a_trigram_model_removes_an_eighth_of_the_errors(speech):
    options = {"device": "cpu", "dtype": "float32"}
    models = [
        Transcriber.from_pretrained(REAL_MODEL, lm=lm, **options) for lm in (None, speech / "text/books-3gram.arpa.gz")
    ]
    greedy, searched = evaluate(models, speech / "librispeech")["models"]
    print([(each["wer"], each["rtfx"]) for each in (greedy, searched)])
    assert searched["wer"] <= 0.88 * greedy["wer"]


def bigrams_of(sentences):
    """An ARPA model with absolute discounting."""
    rows = [["<s>", *sentence.split(), "</s>"] for sentence in sentences]
    words, pairs = Counter(word for row in rows for word in row), Counter(x for row in rows for x in pairwise(row))
    spared = Counter(first for first, _ in pairs)
    ones = [f"{np.log10(n / words.total())}\t{x}\t{np.log10(max(spared[x], 1) / 2 / n)}" for x, n in words.items()]
    twos = [f"{np.log10((n - 0.5) / words[pair[0]])}\t{' '.join(pair)}" for pair, n in pairs.items()]
    head = f"\\data\\\nngram 1={len(ones)}\nngram 2={len(twos)}\n\n\\1-grams:"
    return "\n".join([head, *ones, "\n\\2-grams:", *twos, "\n\\end\\\n"])


@pytest.mark.long
def test_a_model_of_six_commands_does_little_harm_to_other_speech(speech, tmp_path):
    commands = ["TURN ON THE LIGHT", "TURN OFF THE LIGHT", "OPEN THE DOOR", "CLOSE THE DOOR", "PLAY MUSIC", "STOP"]
    (tmp_path / "lm.arpa").write_text(bigrams_of(commands))
    transcriber = Transcriber.from_pretrained(REAL_MODEL, device="cpu", dtype="float32")
    greedy, searched = (
        evaluate(transcriber, speech / "formats/common_voice", lm=lm)["wer"] for lm in (None, tmp_path / "lm.arpa")
    )
    print(greedy, searched)
    assert searched <= greedy + 0.03
