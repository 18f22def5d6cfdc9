"""Aligning text to frames in which every letter's place is known."""

import itertools
import json
import random
import re
import shutil
import string
from functools import partial

import numpy as np
import pytest
import soundfile

from optimum_gaudi.cli import main
from optimum_gaudi.data.text.spelling import Spelling
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.inference.pipelines.align import anchors
from optimum_gaudi.inference.pipelines.align.aligner import Aligner
from optimum_gaudi.inference.pipelines.align.sentences import pieces_of
from optimum_gaudi.inference.pipelines.align.trellis import Trellis
from optimum_gaudi.inference.pipelines.ctc import pipeline as ctc_pipeline
from optimum_gaudi.inference.pipelines.ctc.decoding import Emissions
from optimum_gaudi.jobs.writer import Writer

from ...helpers import TOKENS, files_in, finetune
from ...whisper import write_whisper
from .frames import spoken, tokenizer_of

LETTERS = ["_", *TOKENS[1:]]


def say(words):
    """What a model hears, and each word's span in seconds."""
    heard, spans = "_" * 10, []
    for word in words.upper().split():
        letters = "__".join(word)
        spans.append((0.02 * len(heard), 0.02 * (len(heard) + len(letters))))
        heard += letters + "__||______"
    return heard, spans


@pytest.fixture
def align(tmp_path):
    aligner = Aligner(Spelling(tokenizer_of(LETTERS, tmp_path)), 0.02)
    return lambda text, heard: aligner(Utterance("a", "a", text), Emissions(spoken(heard, LETTERS), len(heard) / 50))


def middles(spans):
    return pytest.approx([(start + end) / 2 for start, end in spans], abs=0.011)


def middles_of(words):
    return [(word.start + word.end) / 2 for word in words]


def test_words_keep_their_spelling_and_oddities_shift_nothing(align):
    heard, spans = say("the story begins the cafe opened in nineteen ten it's well known um that she rode home")
    text = "The “Café” opened — in 1910. Nobody ever said this sentence. It’s well-known that 日 she wrote home!"  # noqa: RUF001
    result = align(text, heard)
    assert [word.word for word in result.words] == text.split()
    expected = [*spans[3:7], (spans[7][0], spans[8][1]), spans[9], (spans[10][0], spans[11][1]), *spans[13:15]]
    timed = [word for word in result.words if word.start is not None and word.word != "1910."]
    assert " ".join(word.word for word in result.words if word.start is None).endswith(
        "Nobody ever said this sentence. 日"
    )
    assert middles_of(timed[:-2] + timed[-1:]) == middles([*expected[:4], *expected[5:], spans[-1]])
    assert [word.word for word in timed if word.confidence < 0.9] == ["wrote"]


def test_a_numeral_gets_the_speech_in_its_place_with_no_confidence(align):
    heard, spans = say("in nineteen ten they left")
    result = align("In 1910, they left", heard)
    assert middles_of(result.words) == middles([spans[0], (spans[1][0], spans[2][1]), *spans[3:]])
    assert [word.confidence for word in result.words][:2] == [
        pytest.approx(1, abs=0.01),
        0,
    ] and not result.untranscribed


@pytest.mark.parametrize(("text", "heard"), [("", "_A_"), ("a b", ""), ("? 12", "___"), ("aaaa bbbb cccc", "_")])
def test_nothing_to_align_is_no_error(align, text, heard):
    result = align(text, heard)
    assert [(word.word, word.start) for word in result.words] == [(word, None) for word in text.split()]
    assert " ".join(piece.text for piece in pieces_of(result) if piece.problem).split() == text.split()


def prose(count, seed):
    draw = random.Random(seed)
    return ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 7))) for _ in range(count)]


def test_a_long_recording_is_aligned_in_small_parts(align, monkeypatch):
    sizes, best_path = [], Trellis.best_path
    monkeypatch.setattr(
        Trellis, "best_path", lambda *a: sizes.append(len(a[1].ids) * len(a[0]._columns)) or best_path(*a)
    )
    said = prose(900, 0)
    heard, spans = say(" ".join(word[:-1] + "x" if n % 9 == 4 else word for n, word in enumerate(said)))
    words = align(" ".join([*said[60:300], *prose(20, 1), *said[300:600], *said[640:]]), heard).words
    assert {word.start for word in words[240:260]} == {None}
    assert middles_of(words[:240] + words[260:]) == pytest.approx(np.mean(spans[60:600] + spans[640:], 1), abs=0.1)
    assert len(sizes) > 10 and max(sizes) < 2_000_000


def test_the_text_of_another_recording_gets_no_confidence_and_bounded_parts(align, monkeypatch):
    monkeypatch.setattr(anchors, "_LARGEST", 200_000)
    result = align(" ".join(prose(200, 2)), say(" ".join(prose(200, 3)))[0])
    assert len(result.words) == 200 and all(piece.problem for piece in pieces_of(result))


def test_a_long_sentence_is_cut_at_its_longest_pause(align):
    said = prose(60, 4)
    pieces = list(
        pieces_of(align(" ".join(said), say(" ".join(said[:25]))[0] + "_" * 30 + say(" ".join(said[25:]))[0]))
    )
    assert pieces[0].text.split() == said[:25] and " ".join(piece.text for piece in pieces).split() == said
    assert all(0 < piece.end - piece.start < 15.5 and not piece.problem for piece in pieces)


SAID = "hello there mr bell said yes to all it cost five pounds then he went home"
TEXT = 'Mr. Bell said "yes" to all.\nIt cost 5 pounds. Nobody would ever say such a thing. Then he went home.'


@pytest.fixture
def run(checkpoint, tmp_path, monkeypatch, capsys):
    """The command on talk.wav, in which the model hears SAID."""
    heard = say(SAID)[0]
    soundfile.write(tmp_path / "talk.wav", np.random.normal(0, 0.1, 320 * len(heard) + 80), 16_000)
    (tmp_path / "talk.txt").write_text(TEXT)
    monkeypatch.setattr(ctc_pipeline, "frames_of", lambda _: spoken(heard, LETTERS))

    def command(*flags, data=tmp_path / "talk.wav", model=checkpoint, status=0):
        assert main(list(map(str, ["align", data, "--model", model, "--device", "cpu", *flags]))) == status
        return capsys.readouterr()[status == 2]

    return command


def test_every_format_has_the_same_times(run, tmp_path):
    row = json.loads(run())
    timed = [(word["start"], word["end"], word["word"]) for word in row["words"] if word["start"] is not None]
    assert [word["word"] for word in row["words"]] == TEXT.split() and len(timed) == 14
    fields = [line.split() for line in run("--format", "ctm").splitlines()]
    assert [(float(a), round(float(a) + float(b), 3), word) for _, _, a, b, word, _ in fields] == timed
    run("--format", "TextGrid", "--output", tmp_path / "grids", data=tmp_path)
    grid = (tmp_path / "grids/talk.TextGrid").read_text()
    intervals = re.findall(r'xmin = (\S+)\s+xmax = (\S+)\s+text = "((?:[^"]|"")*)"\n', grid)
    assert [(float(a), float(b), text.replace('""', '"')) for a, b, text in intervals if text] == timed
    assert [end for _, end, _ in intervals[:-1]] == [start for start, *_ in intervals[1:]]
    assert f"intervals: size = {len(intervals)}" in grid
    for format in ("srt", "vtt"):
        lines = [line for line in run("--format", format).splitlines() if re.search("[a-z]", line)]
        assert " ".join(lines).split() == [word for *_, word in timed]


def test_an_edited_transcript_is_aligned_again(run, tmp_path, caplog):
    for _ in range(2):
        run("--output", tmp_path / "out.jsonl")
    assert "Skipping 1 of 1" in caplog.text
    (tmp_path / "talk.txt").write_text(SAID)
    run("--output", tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == SAID


def test_cut_writes_a_corpus_and_lists_the_rest(run, checkpoint, tmp_path, caplog):
    run("--cut", cut := tmp_path / "cut")
    kept, left = (
        list(map(json.loads, (cut / f"{name}.jsonl").read_text().splitlines())) for name in ("metadata", "left_out")
    )
    assert [row["text"] for row in kept] == ['Mr. Bell said "yes" to all.', "Then he went home."]
    assert [(row["detail"], row["problem"].split()[-1]) for row in left] == [
        ("It cost 5 pounds.", "lacks"),
        ("Nobody would ever say such a thing.", "spoken"),
        ("", "transcript"),
    ]
    spans, (start, end) = say(SAID)[1], kept[0]["source_span"]
    assert spans[1][1] < start < spans[2][0] and spans[7][1] < end < spans[8][0]
    whole, part = (soundfile.read(path)[0] for path in (tmp_path / "talk.wav", cut / kept[0]["file_name"]))
    np.testing.assert_allclose(part, whole[round(start * 16_000) : round(end * 16_000)], atol=1e-4)
    (cut / ".cut.journal").unlink()
    assert "already holds a corpus" in run("--cut", cut, status=2)
    caplog.clear()
    assert finetune(checkpoint, cut, tmp_path / "trained")["train_samples"] == 2 and "Passed over" not in caplog.text


def test_mistakes(run, tmp_path, caplog):
    assert "no CTC head" in run(model=write_whisper(tmp_path / "whisper"), status=2)
    (tmp_path / "talk.txt").unlink()
    assert run(status=1) == "" and "has no transcript" in caplog.text


def test_an_interrupted_cut_says_so_goes_on_and_keeps_edits(run, tmp_path, monkeypatch, capsys):
    (data := tmp_path / "data").mkdir()
    for number, ending in itertools.product(range(4), ("wav", "txt")):
        shutil.copy(tmp_path / f"talk.{ending}", data / f"{number}.{ending}")
    run("--batch_size=1", "--cut", tmp_path / "whole", data=data)
    flags = ["--batch_size=1", "--format=srt", "--output", tmp_path / "srt", "--cut", cut := data / "cut"]
    written, write = [], Writer.put

    def interrupt(output, clip, result):
        if written.append(clip.id) or len(written) == 3:
            raise KeyboardInterrupt
        write(output, clip, result)

    monkeypatch.setattr(Writer, "put", interrupt)
    run(*flags, data=data, status=130)
    for folder in (cut, data):
        assert main(["check", str(folder)]) == 2 and "is unfinished" in capsys.readouterr().err
    (tmp_path / "srt/0.srt").write_text("corrected")
    run(*flags, data=data)
    assert written == list("01223") and (tmp_path / "srt/0.srt").read_text() == "corrected"
    assert files_in(cut) == files_in(tmp_path / "whole") and len(files_in(cut)) == 2 + 8

    (cut / "metadata.jsonl").write_text("mine")
    run(*flags, data=data)
    (data / "1.txt").write_text(SAID)
    assert "metadata.jsonl already exists" in run(*flags, data=data, status=2)
    assert (cut / "metadata.jsonl").read_text() == "mine"


def test_another_recordings_text_fails_and_unspoken_words_are_named(run, tmp_path, caplog):
    (warning,) = json.loads(run())["warnings"]
    assert warning.startswith("7 words were not found") and '"Nobody would ever say such a thing."' in warning
    (tmp_path / "talk.txt").write_text(" ".join(prose(30, 0)))
    assert run("--format=srt", status=1) == "" and "of the 30 words of its transcript" in caplog.text


def test_each_of_several_numerals_gets_its_own_sound(align):
    parts = [say(words) for words in ("count four", "nine", "seven now")]
    offsets = np.cumsum([0] + [len(heard) + 60 for heard, _ in parts]) / 50
    spans = [np.add(span, offset) for (_, some), offset in zip(parts, offsets, strict=False) for span in some]
    assert middles_of(align("Count 4, 9, 7 now", ("_" * 60).join(heard for heard, _ in parts)).words) == middles(spans)


def test_an_abbreviation_ends_no_sentence_and_its_clip_is_left_out(align):
    heard, spans = say("we were all there lieutenant anderson came with doctor chawla and then mr bell left us")
    result = align("We were all there. Lt. Anderson came with Dr. Chawla. And then Mr. Bell left us.", heard)
    assert middles_of(result.words) == middles(spans)
    assert [(piece.text, bool(piece.problem)) for piece in pieces_of(result)] == [
        ("We were all there.", False),
        ("Lt. Anderson came with Dr. Chawla.", True),
        ("And then Mr. Bell left us.", False),
    ]


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_subtitles_as_the_transcript_give_their_text(run, tmp_path, format):
    (tmp_path / "talk.txt").write_text(SAID)
    expected, cues = run(), run("--format", format, "--max_line_width=12")
    (tmp_path / "talk.txt").write_text(cues.replace("bell", "<i>bell</i>").replace("\n", "\r\n"))
    assert run() == expected


def test_names_that_begin_the_lines_are_the_speakers(run, tmp_path):
    script = "ANNA: Hello there, Mr. Bell\nsaid yes to all\n\nBOB: it cost five pounds.\nANNA: Then he went home.\n"
    (tmp_path / "talk.txt").write_text(script)
    lines = [" ".join(x.splitlines()[2:]) for x in run("--format=srt", "--cut", tmp_path / "cut").split("\n\n")]
    assert [line.partition(":")[0] for line in lines] == ["ANNA", "BOB", "ANNA"]
    rows = map(json.loads, (tmp_path / "cut/metadata.jsonl").read_text().splitlines())
    assert [f"{row['speaker']}: {row['text']}" for row in rows] == lines


def test_a_segments_ctm_counts_from_its_start_and_its_textgrid_opens_in_praat(run, tmp_path):
    parselmouth = pytest.importorskip("parselmouth")
    whole, (audio, rate) = run("--format=ctm"), soundfile.read(tmp_path / "talk.wav")
    soundfile.write(tmp_path / "long.wav", np.concatenate([np.zeros(83_754), audio, audio]), rate)
    row = {"file_name": "long.wav", "id": "talk", "offset": 5.2346, "duration": len(audio) / rate - 0.22, "text": TEXT}
    (data := tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert run("--format=ctm", data=data).splitlines()[:-1] == whole.splitlines()[:-1]
    (rttm := tmp_path / "a.rttm").write_text('SPEAKER long 1 0 7.5 <NA> <NA> "A"\nSPEAKER long 1 7.5 9 <NA> <NA> B')
    run("--output", tmp_path / "a.textgrid", "--speakers", rttm, data=data)
    ask = partial(parselmouth.praat.call, parselmouth.read(str(tmp_path / "a.textgrid")))
    numbers = range(1, ask("Get number of intervals", 1) + 1)
    labels = [[x for number in numbers if (x := ask("Get label of interval", tier, number))] for tier in (1, 2)]
    assert labels[0] == [line.split()[4] for line in whole.splitlines()] and set(labels[1]) == {'"A"', "B"}
    assert ask("Get end time of interval", 1, numbers[-1]) == ask("Get end time") and ask("Get start time") == 5.235
