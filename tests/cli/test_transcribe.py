import json
import shutil

import jiwer
import pytest

from optimum_gaudi.cli import main

from ..helpers import read_all, stock_transcripts


@pytest.fixture
def run(checkpoint, capsys):
    def run(*words):
        assert main([*map(str, words), "--model", str(checkpoint), "--device", "cpu", "--dtype", "float32"]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def expected(checkpoint, corpus):
    paths = sorted(corpus.glob("*.wav"))
    return dict(zip([path.stem for path in paths], stock_transcripts(checkpoint, read_all(paths)), strict=True))


def test_one_file_gives_its_text_and_several_their_ids_too(run, corpus, expected):
    assert run("transcribe", corpus / "clip03.wav") == expected["clip03"] + "\n"
    lines = run("transcribe", corpus, "--batch-size", "3").splitlines()
    assert lines == [f"{id}\t{text}" for id, text in expected.items()]


def test_jsonl_rows(run, corpus, expected, tmp_path):
    printed = run("transcribe", corpus, "--split", "test", "--format", "jsonl")
    audio = corpus / "clip14.wav"
    first = {"id": "clip14", "audio": str(audio), "duration": len(read_all([audio])[0]) / 16_000}
    row = json.loads(printed.splitlines()[0])
    assert [word["word"] for word in row.pop("words")] == expected["clip14"].split()
    assert row == first | {"text": expected["clip14"], "warnings": []}
    run("transcribe", corpus, "--split", "test", "--output", tmp_path / "a.jsonl")
    run("transcribe", corpus, "--split", "test", "--format", "jsonl", "--output", tmp_path / "b")
    assert (tmp_path / "a.jsonl").read_text() == (tmp_path / "b" / "transcripts.jsonl").read_text() == printed


def test_an_output_folder_gets_one_file_per_clip_whatever_the_ids(run, corpus, expected, tmp_path):
    shutil.copytree(corpus, tmp_path / "in")
    (tmp_path / "in" / "metadata.csv").write_text("file_name,id\nclip00.wav,a\nclip01.wav,A\nclip02.wav,../b\n")
    assert run("transcribe", tmp_path / "in", "--output", tmp_path / "out") == ""
    written = {path.name: path.read_text().removesuffix("\n") for path in (tmp_path / "out").glob("*.txt")}
    assert written == {"a.txt": expected["clip00"], "A-2.txt": expected["clip01"], "_._b.txt": expected["clip02"]}


def test_evaluate_scores_the_test_split(run, corpus, expected):
    result = json.loads(run("evaluate", corpus, "--json", "--batch_size", "5"))
    said = [line.split(",")[1] for line in (corpus / "metadata.csv").read_text().splitlines()[-5:]]
    heard = [
        " ".join(word.strip("'") for word in text.lower().replace("</s>", "< s>").split())
        for text in list(expected.values())[-5:]
    ]
    seconds = [len(text) / 10 for text in said]
    assert result.pop("rtfx") > 0 and result.pop("split") == "test"
    edits = jiwer.process_words(said, heard)
    assert result.pop("normalization").startswith("standard: NFKC") and result.pop("failed") == []
    assert result.pop("warnings") == []
    errors = [row["substitutions"] + row["deletions"] + row["insertions"] for row in result.pop("worst")]
    assert errors == sorted(errors, reverse=True) and sum(errors) == round(edits.wer * result["words"])
    assert result == pytest.approx(
        {
            **{name: getattr(edits, name) for name in ("substitutions", "deletions", "insertions")},
            "words": len(" ".join(said).split()),
            "wer": jiwer.wer(said, heard),
            "cer": jiwer.cer(said, heard),
            "clips": 5,
            "audio_seconds": sum(seconds),
            "padding": 1 - sum(seconds) / (5 * max(seconds)),
            "shapes": 1,
            "skipped_seconds": 0,
            "busy_slots": None,
        }
    )
    assert run("evaluate", corpus, "--split", "train").splitlines()[0].endswith("on 14 clips of the split train")
