"""Who speaks: from RTTM files and from channels."""

import csv
import json
import random

import numpy as np
import pytest
import soundfile

from optimum_gaudi import Transcript, Word
from optimum_gaudi.cli import main
from optimum_gaudi.data.rttm import Diarization, Turn
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.inference.speakers import assign, with_turns
from optimum_gaudi.jobs.formats import render

from .test_formats import transcript_of
from .whisper import oracle
from .whisper.conftest import whisper  # noqa: F401
from .whisper.test_recordings import load

# ruff: noqa: F811


def longest_overlap(word, turns):
    """WhisperX's rule, with the nearest turn for a word that overlaps none."""
    shares = {}
    for start, end, who in turns:
        shares[who] = shares.get(who, 0) + max(min(end, word.end) - max(start, word.start), 0)
    nearest = min(turns, key=lambda turn: abs(turn.start + turn.end - word.start - word.end)).speaker
    return max(shares, key=shares.get) if any(shares.values()) else nearest


def test_words_of_meetings_get_their_speakers_also_from_turns_that_are_off(speech):
    diarization, draw, wrong, count = Diarization(speech / "meetings/aligned"), random.Random(0), np.zeros((2, 2)), 0
    for path in sorted((speech / "meetings").glob("*.words.tsv")):
        rows = sorted(
            csv.DictReader(path.read_text().splitlines(), delimiter="\t"), key=lambda row: float(row["start"])
        )
        said = [Word(row["word"], float(row["start"]), float(row["end"]), 1, speaker=row["speaker"]) for row in rows]
        alone = [not any(x.speaker != w.speaker and x.start < w.end and w.start < x.end for x in said) for w in said]
        turns, count = diarization.turns_of(name := path.name.partition(".")[0], name, None), count + sum(alone)
        for trial in range(21):
            edges = (sorted(edge + draw.uniform(-0.3, 0.3) * bool(trial) for edge in turn[:2]) for turn in turns)
            moved = sorted(Turn(*span, turn.speaker) for span, turn in zip(edges, turns, strict=True))
            for rule, found in enumerate(
                [assign([Word(*x) for x in said], moved), [longest_overlap(x, moved) for x in said]]
            ):
                wrong[int(bool(trial)), rule] += sum(
                    who != x.speaker for who, x, a in zip(found, said, alone, strict=True) if a
                )
    print(
        count,
        "words. Wrong by ours and by the longest overlap, then with moved edges:",
        wrong / [[count], [20 * count]],
    )
    assert wrong[0, 0] <= 0.05 * count and wrong[1, 0] < wrong[1, 1]


def test_an_edge_that_is_slightly_off_moves_to_the_pause_and_no_word_is_left_out():
    transcript = transcript_of(["Are", "you", "there?", "I", "am", "here.", "Far."], [0, 0, 0, 0.3, 0, 0, 60])
    turns = [Turn(0, transcript.words[3].end - 0.01, "<i>Ann"), Turn(transcript.words[3].end - 0.01, 2, "B&b\x1b")]
    assert longest_overlap(transcript.words[3], turns) == "<i>Ann"
    result, clip = with_turns(transcript, turns), Utterance("a", "a")
    assert [word.speaker[0] for word in result.words] == list("<<<BBBB") and result.text == transcript.text
    again = Transcript.from_row(json.loads(render("jsonl", clip, None, result)))
    assert again.to_row() == result.to_row() and again.words[0].speaker == again.segments[0].speaker == "<i>Ann"
    assert render("txt", clip, None, result) == "<i>Ann: Are you there?\nB&b\\u001b: I am here. Far.\n"
    srt, vtt = ([x.splitlines()[-1] for x in render(kind, clip, None, result).split("\n\n")] for kind in ("srt", "vtt"))
    assert srt == ["\u2039i\u203aAnn: Are you there?", "B&b\\u001b: I am here.", "Far."]
    assert vtt[1:3] == ["<v &lt;i&gt;Ann>Are you there?", "<v B&amp;b\\u001b>I am here."]


@pytest.fixture
def call(whisper, tmp_path, monkeypatch):
    """A has a b c, and later g h. B says d e f, and begins before A has ended."""
    oracle.install(monkeypatch, load(whisper).tokenizer)
    channels = [oracle.spoken("abc", 3, "gh", 0.5)[0], oracle.spoken(1.2, "def", 3.3)[0]]
    for name, audio in (("call", np.stack(channels, 1)), ("mono", oracle.spoken("abc", 1, "de")[0])):
        soundfile.write(tmp_path / f"{name}.wav", audio, 16_000, "FLOAT")
    return lambda *words: main(list(map(str, ["transcribe", f"--model={whisper}", "--language=en", *words])))


def test_the_channels_of_a_call_become_one_transcript(call, whisper, tmp_path, capsys, caplog):
    assert call(tmp_path, "--speakers=channels") == 1 and "mono.wav has one channel" in caplog.text
    assert capsys.readouterr().out == "call\tA: a b c B: d e f A: g h\n"
    assert call(tmp_path / "call.wav", "--speakers=channels", "--format=vtt") == 0
    cues = [block.splitlines() for block in capsys.readouterr().out.split("\n\n")[1:]]
    assert [text for _, text in cues] == ["<v A>a b c", "<v B>d e f", "<v A>g h"] and cues[1][0][:12] < cues[0][0][-12:]
    transcriber, stereo = load(whisper), soundfile.read(tmp_path / "call.wav")[0]
    (hint,) = transcriber.transcribe(stereo).warnings
    assert "--speakers channels" in hint and not transcriber.transcribe(stereo, speakers="channels").warnings
    same = oracle.spoken("abcdefghijkl")[0][:, None] * [1, 1]
    assert not transcriber.transcribe(same).warnings
    with pytest.raises(ValueError, match="hold the same speech"):
        transcriber(same, speakers="channels")


def test_rttm_turns_are_matched_by_file_id_and_a_changed_one_is_redone(call, tmp_path, capsys, caplog):
    (folder := tmp_path / "turns").mkdir()
    lines = [
        ";; a comment",
        "",
        "speaker\tmono 1 0,0 1.5 <NA> <NA> Zo\u00eb",
        "SPEAKER mono 1 2.4 2 <NA> <NA> Bob <NA> <NA>",
    ]
    (folder / "all.RTTM").write_text("\r\n".join(lines), "utf-16")
    command = [tmp_path / "call.wav", tmp_path / "mono.wav", "--speakers", folder, "--output", tmp_path / "out"]
    assert call(*command) == 1 and "has no turns for call, only for mono" in caplog.text
    assert (tmp_path / "out/mono.txt").read_text() == "Zo\u00eb: a b c\nBob: d e\n"
    (folder / "all.RTTM").write_text(lines[-1])
    assert call(*command[1:]) == 0 and (tmp_path / "out/mono.txt").read_text() == "Bob: a b c d e\n"

    assert call(tmp_path / "mono.wav", "--word_timestamps", "--output", saved := tmp_path / "a.jsonl") == 0
    assert main(["subtitles", str(saved), f"--output={tmp_path}", f"--speakers={folder}"]) == 0
    assert "Bob: a b c" in (tmp_path / "mono.srt").read_text()
    (folder / "all.RTTM").write_text(lines[-1].replace("Bob", "Bob Smith"))
    assert call(*command) == 2 and "Line 1 of" in capsys.readouterr().err
