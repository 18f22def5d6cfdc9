import html
import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_gaudi.cli import main
from optimum_gaudi.data.text.scoring import Score, error_rates, normalize_text
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.errors import UsageError
from optimum_gaudi.inference.options import CueOptions
from optimum_gaudi.inference.transcript import Transcript, Word
from optimum_gaudi.jobs.cues import cues
from optimum_gaudi.jobs.formats import render

from ..helpers import files_in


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


WORDS = st.sampled_from(["a", "the", "Hello,", "end.", "Dr.", "\u56db", "x" * 12, "y" * 90, "<b>", "a b"])
TIMES = st.floats(0, 30) | st.sampled_from([0, 1, 1.0004])


@given(
    st.lists(st.tuples(WORDS, TIMES, TIMES, st.sampled_from(["A", "B", "name" * 30])), max_size=40),
    st.builds(CueOptions, st.integers(8, 60), st.integers(1, 3), st.floats(1, 9)),
    st.booleans(),
    st.booleans(),
)
@settings(max_examples=150)
def test_one_speakers_cues_are_in_order_apart_and_within_their_limits(spoken, limits, is_sorted, names):
    spoken = sorted(spoken, key=lambda each: each[1]) if is_sorted else spoken
    words = tuple(Word(text, start, start + (end - 3) / 9, 1, speaker=who) for text, start, end, who in spoken)
    found = cues(Transcript(" ".join(word.word for word in words), 20, words), limits, names)
    assert [cue.start for cue in found] == sorted(cue.start for cue in found)
    for cue in found:
        assert len(cue.lines) <= limits.max_line_count and all(0 < len(x) <= limits.max_line_width for x in cue.lines)
        assert 0 < cue.end - cue.start <= limits.max_cue_seconds + 1e-9
    for who in {word.speaker for word in words}:
        own = [cue for cue in found if cue.speaker == who]
        assert all(first.end <= second.start for first, second in pairwise(own))
        shown = "".join(re.sub(r"^\w+: ", "", " ".join(cue.lines)) for cue in own)
        assert shown.replace(" ", "") == "".join(word.word for word in words if word.speaker == who).replace(" ", "")
    assert not names or all(": " in b.lines[0] for a, b in pairwise(found) if a.speaker != b.speaker)


def test_breaks_follow_the_phrases_and_leave_no_orphan():
    text = "At nine this morning, Dr. Clark and mission control in Houston lost contact with our shuttle Columbia. Why?"
    transcript = transcript_of(text.split(), [0.02] * 17 + [1.2])
    assert [cue.lines for cue in cues(transcript)] == [
        ["At nine this morning,"],
        ["Dr. Clark and mission control in Houston", "lost contact with our shuttle Columbia."],
        ["Why?"],
    ]


def test_a_quick_cue_stays_on_into_the_silence():
    words = tuple(
        Word(text, start, start + 0.2, 1) for text, start in (("Extraordinarily", 0), ("complicated.", 0.2), ("So.", 9))
    )
    first, _ = cues(Transcript("Extraordinarily complicated. So.", 10, words))
    assert first.end == pytest.approx(28 / 17, abs=0.001)


def test_saved_rows_become_the_subtitles_of_the_command(checkpoint, corpus, tmp_path, caplog):
    command, limits = ["transcribe", str(corpus), f"--model={checkpoint}"], ["--max_line_width=9", "--max-line-count=1"]
    assert main([*command, f"--output={tmp_path}/a.jsonl"]) == 0
    assert main([*command, f"--output={tmp_path}/direct", "--format=vtt", *limits]) == 0
    assert main([*command, f"--output={tmp_path}/direct", "--format=vtt"]) == main([*command, *limits]) == 2
    again = ["subtitles", f"{tmp_path}/a.jsonl", f"--output={tmp_path}/saved", "--format=vtt"]
    assert main([*again, *limits]) == main([*again, *limits]) == 0
    assert main(again) == 1 and "already exists" in caplog.text
    assert files_in(tmp_path / "saved") == files_in(tmp_path / "direct")
    assert main([*again, "--overwrite"]) == 0 and files_in(tmp_path / "saved") != files_in(tmp_path / "direct")

    rows = [{"id": "../a", "duration": 9, "text": "Hi you.", "segments": [{"text": "Hi you.", "start": 1, "end": 3}]}]
    rows += [{"id": "b", "duration": 1, "text": "untimed"}, {"id": "c"}, []]
    (tmp_path / "b.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    assert main(["subtitles", f"{tmp_path}/b.jsonl", f"--output={tmp_path}/b"]) == 1
    assert list(files_in(tmp_path / "b").values()) == [b"1\n00:00:01,000 --> 00:00:03,000\nHi you.\n"]
    assert all(text in caplog.text for text in ("Line 3 of", "has no times", "Line 7 of", "Wrote 1 of 4"))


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
