"""The n-gram model against figures worked out by hand, and the search against trying every path."""

import gzip
import itertools
import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main
from optimum_gaudi.data.ngrams.arpa import ArpaModel
from optimum_gaudi.data.ngrams.binary import open_binary
from optimum_gaudi.data.text.spelling import Spelling
from optimum_gaudi.errors import UsageError
from optimum_gaudi.inference.engine.rows import RowBatcher
from optimum_gaudi.inference.pipelines.ctc.decoding import GreedyDecoder, Transcription
from optimum_gaudi.inference.pipelines.ctc.search import beam, scorer
from optimum_gaudi.inference.pipelines.ctc.search.lexicon import Lexicon
from optimum_gaudi.inference.pipelines.ctc.search.tuning import best_weights

from .frames import ARPA, frames_of, spoken, tokenizer_of

BINARY = Path(__file__).with_name("trigram.bin")
"""KenLM's `build_binary` made it of ARPA."""
BY_HAND = {
    "A B": -0.2 - 0.05 - 0.1,
    "A A": -0.2 + (-0.25 - 0.2 - 0.6) + (-0.2 - 1.1),
    "AB A B": (-0.3 - 0.9) - 0.7 - 0.3 - 0.1,
    "A B BAA": -0.2 - 0.05 + (-0.15 - 0.1 - 1.3) - 1.1,
    "": -0.3 - 1.1,
}


@pytest.fixture
def arpa(tmp_path):
    (tmp_path / "lm.arpa").write_text(ARPA)
    return tmp_path / "lm.arpa"


@pytest.mark.parametrize("form", ["plain", "gzip", "as Windows saves it", "binary"])
def test_sentences_score_as_computed_by_hand(arpa, form):
    if form == "binary":
        pytest.importorskip("flashlight.lib.text")
    saved = ("\ufeffA title\n" + ARPA).replace("\n", "\r\n").replace("\t", " ").encode()
    arpa.write_bytes({"gzip": gzip.compress(ARPA.encode()), "as Windows saves it": saved}.get(form, ARPA.encode()))
    model = open_binary(BINARY) if form == "binary" else ArpaModel(arpa)
    for sentence, expected in BY_HAND.items():
        context, total = model.start, 0
        for word in sentence.split():
            score, context = model.score(context, model.words.index(word))
            total += score
        assert total + model.finish(context) == pytest.approx(expected), sentence


def test_a_form_feed_may_be_a_word(arpa):
    arpa.write_text(ARPA.replace("BAA", "\f"))
    assert (model := ArpaModel(arpa)).score((), model.words.index("\f"))[0] == pytest.approx(-1.3)


def test_a_model_of_few_words_glues_no_others_together(arpa, tmp_path):
    decode, frames = GreedyDecoder(tokenizer_of("_|AB", tmp_path), 1), spoken("BA|B_BA|ABAB", "_|AB")
    frames.scores[frames.ids == 1, :2] = np.log([0.95, 0.05])
    judge = scorer.Scorer(decode.spelling, Lexicon(arpa, decode.spelling, None), [], 0.4, 0.5)
    (transcription := Transcription(decode, beam.Beam(judge, 32))).add(0, frames)
    assert transcription.result(1).text == "BA BBA ABAB"


def log10_of(words):
    """The textbook's recursion, on the file's own text."""
    rows = [line.split("\t") for line in ARPA.lower().splitlines() if "\t" in line]
    table = {tuple(row[1].split()): (float(row[0]), float((*row, 0)[2])) for row in rows}

    def of(gram):
        return table[gram][0] if gram in table else table.get(gram[:-1], (0, 0))[1] + of(gram[1:])

    history, total = ["<s>"], 0
    for word in [*words, "</s>"]:
        known = (word,) in table
        total += of((*history[-2:], word)) if known else scorer.unknown_word(4) + scorer.UNKNOWN_LETTER * len(word)
        history = [*history, word] if known else []
    return total


@pytest.mark.parametrize("hotwords", [[], ["AB", "b a", "a"]])
@pytest.mark.parametrize("has_model", [True, False])
def test_a_wide_beam_finds_the_likeliest_of_all_texts_and_its_best_path(
    arpa, tmp_path, monkeypatch, has_model, hotwords
):
    monkeypatch.setattr(beam, "BEAM_MARGIN", math.inf)
    monkeypatch.setattr(beam, "TOKEN_MARGIN", math.inf)
    decode = GreedyDecoder(tokenizer_of("_|ab", tmp_path), 1)
    judge = scorer.Scorer(
        decode.spelling, Lexicon(arpa, decode.spelling, None) if has_model else None, hotwords, 0.7, 1.5
    )
    paths, bonuses, differs = np.array(list(itertools.product(range(4), repeat=6))), [], 0
    texts, outweighed = [], 0
    for path in paths:
        words = "".join(["", " ", "a", "b"][token] for token, _ in itertools.groupby(path)).split()
        texts.append(" ".join(words))
        runs = [" ".join(words[first : first + size]) for size in (1, 2) for first in range(len(words) - size + 1)]
        hot = sum(len(run.replace(" ", "")) for run in runs if run in map(str.lower, hotwords))
        bonuses.append(
            scorer.HOTWORD_LETTER * hot + has_model * (0.7 * math.log(10) * log10_of(words) + 1.5 * len(words))
        )
    text_of = np.unique(texts, return_inverse=True)[1]
    for seed in range(40):
        logits = np.random.default_rng(seed).normal(0, 2, (6, 4))
        weights, frames = np.exp(logits[np.arange(6), paths].sum(1) + bonuses), frames_of(logits)
        likeliest = np.bincount(text_of, weights).argmax()
        best = paths[(weights * (text_of == likeliest)).argmax()]
        outweighed += text_of[weights.argmax()] != likeliest
        search = beam.Beam(judge, 1000)
        found = [search.add(frames.cut(0, seed % 7)), search.add(frames.cut(seed % 7)), search.finish()]
        assert np.concatenate([each.ids for each in found]).tolist() == best.tolist()
        expected = np.exp(logits[np.arange(6), best]) / np.exp(logits).sum(1)
        assert np.concatenate([each.probabilities for each in found]) == pytest.approx(expected, rel=1e-5)
        differs += best.tolist() != frames.ids.tolist()
    assert differs > 5 and outweighed


def test_a_long_recording_settles_as_it_goes_and_keeps_its_times(arpa, tmp_path):
    decode, frames = GreedyDecoder(tokenizer_of("_|AB", tmp_path), 1), spoken("A_||BA_A|__AB|" * 50, "_|AB")
    judge = scorer.Scorer(decode.spelling, Lexicon(arpa, decode.spelling, None), [], 0.4, 0.5)
    transcription, told = Transcription(decode, beam.Beam(judge, 8)), ""
    for first in range(0, 700, 70):
        transcription.add(first, frames.cut(first, first + 100))
        told += transcription.delta()
    result = transcription.result(700)
    assert result == decode(frames, 700) and result.text.startswith(told) and len(told) > 0.8 * len(result.text)


def test_of_two_spellings_in_the_model_the_likelier_serves_a_vocabulary_of_one_case(arpa, tmp_path):
    arpa.write_text(ARPA.replace("BAA", "ab"))
    caseless, cased = (Lexicon(arpa, Spelling(tokenizer_of(tokens, tmp_path)), None) for tokens in ("_|ab", "_|abAB"))
    assert caseless.model.words[caseless.ids["ab"]] == "AB" and cased.ids.keys() == {"A", "B", "AB", "ab"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "neither an ARPA file"),
        (bytes(range(256)) * 99, "neither an ARPA file"),
        (gzip.compress(ARPA.encode())[:100], "Cannot read"),
        (ARPA[:-60].encode(), "lacks"),
        (ARPA.replace("\\end\\", "").encode(), "the closing mark"),
        (ARPA.replace("2=   4", "2=5").encode(), "2-gram 5 of 5"),
        (ARPA.replace("2=   4", "2=3").encode(), "heading of the 3-grams"),
        (ARPA.replace("AB A\n", "AB C\n").encode(), "at line 20"),
        (ARPA.replace("-0.7", "nan").encode(), "not numbers"),
        (ARPA.replace("3=   2", "3=9000000000").encode(), "the limit is 200,000,000"),
        (ARPA.replace("A", "Ж").encode(), "can spell 27% of the text"),
        (BINARY.read_bytes()[:200], "KenLM"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_gets_one_line(arpa, tmp_path, content, cause):
    arpa.write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        Lexicon(arpa, Spelling(tokenizer_of("_|ab", tmp_path)), None)


@pytest.fixture
def run(checkpoint, capsys):
    def command(*words, model=checkpoint, status=0):
        assert main(list(map(str, [*words, "--model", model, "--device", "cpu", "--dtype", "float32"]))) == status
        return capsys.readouterr()[status == 2]

    return command


@pytest.mark.slow
def test_the_command_and_the_class_search_alike_in_any_batch(run, checkpoint, corpus, arpa, tmp_path):
    flags = ["transcribe", corpus, "--format", "jsonl", "--window_seconds", 1, "--batch_size", 4]
    rows = [json.loads(line) for line in run(*flags, "--lm", arpa, "--lm_weight", 2, "--hotwords", "Dab").splitlines()]
    options = {"window_seconds": 1, "batch_size": 1, "device": "cpu", "dtype": "float32"}
    transcriber = Transcriber.from_pretrained(checkpoint, lm=arpa, lm_weight=2, hotwords="dab", **options)
    texts = [row["text"] for row in rows]
    assert texts == transcriber([row["audio"] for row in rows]) and max(row["duration"] for row in rows) > 1
    assert [word["word"] for row in rows for word in row["words"]] == " ".join(texts).split()
    greedy = run(*flags)
    assert texts != [json.loads(line)["text"] for line in greedy.splitlines()]
    assert greedy == run(*flags, "--beam_size", 4)
    (other := tmp_path / "other.arpa").write_text(ARPA.replace("-0.", "-9."))
    for weight in (0, 2):
        first, second = (run(*flags, "--lm", lm, "--lm_weight", weight, "--beam_size", 4) for lm in (arpa, other))
        assert (first == second) == (weight == 0)

    run(*flags, "--lm", arpa, "--output", tmp_path / "out")
    run(*flags, "--lm", shutil.copy(arpa, tmp_path / "moved"), "--output", tmp_path / "out")
    arpa.write_text(ARPA.replace("-0.7", "-0.8"))
    assert "another lm" in run(*flags, "--lm", arpa, "--output", tmp_path / "out", status=2)


@pytest.mark.slow
def test_a_checkpoint_saved_with_a_language_model(run, checkpoint, corpus, arpa, tmp_path, caplog):
    """In the layout of `Wav2Vec2ProcessorWithLM`, which cannot be imported without pyctcdecode."""
    model = shutil.copytree(checkpoint, tmp_path / "model")
    assert "no models in language_model/" in run("transcribe", corpus, "--lm", "auto", model=model, status=2)
    for file in (model / "preprocessor_config.json", model / "tokenizer_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"processor_class": "Wav2Vec2ProcessorWithLM"}))
    (model / "language_model").mkdir()
    for name, text in {"3gram.arpa": ARPA, "unigrams.txt": "A\n", "attrs.json": '{"alpha": 0, "beta": 9}'}.items():
        (model / "language_model" / name).write_text(text)
    assert run("transcribe", corpus, model=model) == run("transcribe", corpus) and "--lm auto" in caplog.text
    own = run("transcribe", corpus, "--lm", "auto", model=model)
    assert own == run("transcribe", corpus, "--lm", arpa, "--lm_weight", 0, "--word_bonus", 9)
    assert own != run("transcribe", corpus, "--lm", "auto", "--word_bonus", -9, model=model)


def test_tuning_runs_the_model_once_and_reports_what_those_weights_give(run, corpus, arpa, monkeypatch):
    calls, launch = [], RowBatcher._launch
    monkeypatch.setattr(RowBatcher, "_launch", lambda *args: calls.append(1) or launch(*args))
    flags = ["evaluate", corpus, "--lm", arpa, "--json", "--batch_size", 1, "--beam_size", 4]
    assert "no validation split" in run(*flags, "--tune_lm", status=2)
    tuned = json.loads(run(*flags, "--split", "test", "--tune_lm"))
    assert len(calls) == 5 and len(tuned["trials"]) > 5 and tuned["wer"] == min(each["wer"] for each in tuned["trials"])
    again = json.loads(run(*flags, "--lm_weight", tuned["lm_weight"], "--word_bonus", tuned["word_bonus"]))
    assert (again["wer"], again["cer"]) == (tuned["wer"], tuned["cer"])


def test_the_weights_walk_to_a_bowls_bottom():
    assert best_weights(lambda at: 9 * (at[0] - 1.1) ** 2 + (at[1] + 1.5) ** 2, (0.4, 1))[0] == (1.1, -1.5)


def test_mistakes(run, corpus, arpa, monkeypatch):
    for flags, cause in [
        (["--lm", "nowhere.arpa"], "is not a file"),
        (["--lm_weight", 1], "Add --lm"),
        (["--lm", arpa, "--lm_weight", "nan"], "from 0 to 100"),
        (["--hotwords", "R2-D2"], "cannot spell the hotword 'R2-D2'"),
    ]:
        assert cause in run("transcribe", corpus, *flags, status=2)
    monkeypatch.setitem(sys.modules, "flashlight.lib.text.dictionary", None)
    monkeypatch.setattr("optimum_gaudi.data.ngrams.binary.find_spec", lambda _: None)
    assert "pip install '.[kenlm]'" in run("transcribe", corpus, "--lm", BINARY, status=2)
