import html
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimum_gaudi.data.text.scoring import Score, error_rates, normalize_text
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.errors import UsageError
from optimum_gaudi.inference.transcript import Transcript, Word
from optimum_gaudi.jobs.formats import render
from optimum_gaudi.jobs.subtitles import cues


def transcript_of(texts, gaps):
    words, now = [], 0.0
    for text, gap in zip(texts, gaps, strict=True):
        words.append(Word(text, now + gap, now := now + gap + 0.06 * len(text), 1.0))
    return Transcript(" ".join(texts), now, tuple(words))


@given(st.lists(st.tuples(st.integers(1, 14), st.sampled_from([0.02, 0.05, 0.3, 0.9, 4.0])), max_size=80))
def test_cues_are_readable_in_order_and_lose_no_word(spoken):
    transcript = transcript_of(["x" * size for size, _ in spoken], [gap for _, gap in spoken])
    found = cues(transcript)
    assert " ".join(line for cue in found for line in cue.lines) == transcript.text
    assert all(len(cue.lines) <= 2 and max(map(len, cue.lines)) <= 42 and 0 < cue.end - cue.start <= 7 for cue in found)
    assert all(first.end <= second.start for first, second in pairwise(found))
    assert all(cue.end <= transcript.duration for cue in found)


def test_the_two_subtitle_formats():
    transcript, clip = transcript_of(["ONE", "TWO", "四", "五"], [3599.9995, 0.02, 2, 0]), Utterance("a", "a.wav")
    srt = "1\n01:00:00,000 --> 01:00:01,000\nONE TWO\n\n2\n01:00:02,380 --> 01:00:02,500\n四 五\n"
    assert render("srt", clip, None, transcript_of(["ONE", "TWO", "四", "五"], [3600, 0.02, 2, 0])) == srt
    assert re.fullmatch(
        r"WEBVTT\n\n01:00:00\.000 --> .*\nONE TWO\n\n.*\n四 五\n", render("vtt", clip, None, transcript)
    )
    assert render("vtt", clip, None, Transcript("", 1.0)) == "WEBVTT\n"


def test_text_stays_text():
    said = ["<unk>", "-->", "a&b", "{\\an8}", "x\n\n9"]
    srt, vtt = (render(kind, Utterance("a", "a"), None, transcript_of(said, [0] * 5)) for kind in ("srt", "vtt"))
    assert len(srt.splitlines()) == 3 and not set(srt.splitlines()[2]) & set("<>{}")
    assert vtt.count("-->") == 1 and "<" not in vtt
    assert html.unescape(vtt.splitlines()[3]) == " ".join(" ".join(said).split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hello, 'world'! It\u2019s", "hello world it's"),
        ("¿Que\u0301 AÑO?", "qué año"),
        ("STRASSE Straße", "strasse strasse"),
        ("İSTANBUL", "istanbul"),
        ("ΟΔΌΣ οδός", "οδόσ οδόσ"),
        ("हिन्दी में।", "हिन्दी में"),
        ("می\u200cروم، خوب؟\u200f", "می\u200cروم خوب"),
        ("你好。\uff2f\uff2b です", "你 好 ok で す"),
        ("ที่นี่", "ที่ นี่"),
        ("안녕 하세요.", "안녕 하세요"),
    ],
)
def test_normalisation_keeps_every_scripts_letters(text, expected):
    assert normalize_text(text) == expected == normalize_text(expected)


def test_scores_are_against_the_original_text():
    assert error_rates(["hello you", ""], ["helo you", ""]) == pytest.approx({"wer": 1 / 2, "cer": 1 / 9})
    assert error_rates(["你好世界。"], ["你好 视界"]) == {"wer": 1 / 4, "cer": 1 / 4}
    assert Score.of("Hello, you", "hello you", normalization="none").substitutions == 1
    with pytest.raises(UsageError, match="Every reference"):
        error_rates([""], ["a"])


def test_an_alignment_marks_each_edit():
    score = Score.of("a b c d e", "a x c e f")
    assert (score.errors, score.words) == (3, 5)
    reference, hypothesis, marks = Score.of("one two three", "one too").aligned().splitlines()
    assert (reference.split()[1:], sorted(marks.split())) == (
        ["one", "two", "three"],
        ["D", "S"],
    ) and "too" in hypothesis
