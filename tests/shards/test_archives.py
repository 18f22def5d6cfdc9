"""Tar shards as inputs. The oracle is the same clips as files."""

import json
import os
import pickle
import tarfile

import pytest

from optimum_gaudi.data.audio import held
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions

from ..helpers import accept_any_alignment
from .formats import WRITERS, tar_of

pytestmark = pytest.mark.slow


def rows_in(text, *keys):
    return [[json.loads(line)[key] for key in keys or ("id", "text", "words")] for line in text.splitlines()]


@pytest.fixture(scope="module")
def clips(corpus):
    return Corpus.open(corpus, ReadOptions()).select()


@pytest.fixture(scope="module")
def shards(clips, tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in WRITERS}
    for kind, write in WRITERS.items():
        write(clips, folders[kind], 7)
    return folders


@pytest.fixture
def audio(corpus):
    return [path.read_bytes() for path in sorted(corpus.glob("*.wav"))]


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_gives_the_files_texts_and_scores(run, corpus, shards, kind):
    assert rows_in(run("transcribe", shards[kind], "--format=jsonl")) == rows_in(
        run("transcribe", corpus, "--format=jsonl")
    )
    found, expected = (json.loads(run("evaluate", data, "--split=all", "--json")) for data in (shards[kind], corpus))
    assert all(found[key] == expected[key] for key in ("wer", "cer", "clips", "words", "split"))
    report = json.loads(run("check", shards[kind], "--json"))
    assert (list(report["layouts"]), report["clips"]) == ([kind], 19)
    assert report["hours"] == pytest.approx(expected["audio_seconds"] / 3600)


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("WebDataset", "speech-{001..002}.tar"),
        ("WebDataset", "*-00[12].tar"),
        ("NeMo", "audio__OP_1..2_CL_.tar"),
        ("Shar", "recording.{000001..000002}.tar"),
    ],
)
def test_ranges_and_globs_name_shards(run, shards, clips, kind, pattern, monkeypatch):
    accept_any_alignment(monkeypatch)
    found = rows_in(run("align", shards[kind] / pattern), "id", "text")
    assert found == [[clip.id, clip.text] for clip in clips[7:]]


def test_a_rerun_opens_no_finished_shard_and_keeps_edits(run, shards, tmp_path, decoded, monkeypatch):
    command = ["transcribe", shards["WebDataset"], "--output", tmp_path]
    run(*command)
    (tmp_path / "clip03.txt").write_text("corrected")
    expected = (tmp_path / "clip04.txt").read_text()
    (tmp_path / "clip04.txt").unlink()
    monkeypatch.setattr(tarfile, "open", None)
    run(*command)
    assert [(tmp_path / f"clip0{n}.txt").read_text() for n in (3, 4)] == ["corrected", expected] and len(decoded) == 19
    assert "another window_seconds" in run(*command, "--window_seconds=2", status=2)


@pytest.mark.parametrize("where", ["in a member", "at a header", "in a header", "compressed", "a damaged header"])
def test_a_broken_tar_says_so_and_loses_nothing_before_or_after(run, audio, tmp_path, caplog, where):
    (data := tmp_path / "data").mkdir()
    members = {f"a{number}.wav": content for number, content in enumerate(audio[:4])}
    whole = tar_of(file := data / "0.tar", members, "w:gz" if where == "compressed" else "w").read_bytes()
    tar_of(data / "1.tar", {"b.wav": audio[5]})
    with tarfile.open(file) as archive:
        last = archive.getmembers()[-1].offset
    cut = {"in a member": last + 2000, "at a header": last, "in a header": last + 99, "compressed": len(whole) - 60}
    file.write_bytes(whole[: cut[where]] if where in cut else whole[:last] + b"junk" + whole[last + 4 :])
    run("transcribe", data, "--output", output := tmp_path / "a.jsonl", status=1)
    assert "0.tar is cut short or damaged after a" in caplog.text
    assert {"a0", "a1", "b"} <= {id for (id,) in rows_in(output.read_text(), "id")}
    file.write_bytes(whole)
    run("transcribe", data, "--output", output)
    assert output.read_text() == run("transcribe", data, "--format=jsonl")


def test_what_is_no_audio_fails_alone_and_no_pickle_is_loaded(run, audio, tmp_path, caplog):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    members = {"README": b"", "a.wav": b"junk", "b.pkl": pickle.dumps(Harmful()), "c.wav": audio[0], "._c.wav": b"x"}
    tar_of(tmp_path / "a.tar", members | {"c.pyd": pickle.dumps(Harmful())})
    assert rows_in(run("transcribe", tmp_path / "a.tar", tmp_path / "b.tar", "--format=jsonl", status=1), "id") == [
        ["c"]
    ]
    for words in ("Cannot decode", "a.tar/a.wav", "a.tar/b.pkl is a pickle", "b.tar does not exist", "README"):
        assert words in caplog.text
    assert (
        "No clip could be scored" in run("evaluate", tmp_path / "a.tar", status=2)
        and "c.pyd is a pickle" in caplog.text
    )
    assert "none is run" in run("transcribe", f"pipe:mkdir {tmp_path}/ran", status=2)
    (tmp_path / "m.csv").write_text(f"file_name\npipe:mkdir {tmp_path}/ran\n")
    assert "line 2, A pipe:" in run("transcribe", tmp_path / "m.csv", status=2) and not (tmp_path / "ran").exists()
    problems = json.loads(run("check", tmp_path / "a.tar", "--command=pretrain", "--json", status=1))["problems"]
    assert [(each["id"], each["problem"]) for each in problems] == [("a", "unreadable"), ("b", "unreadable")]


def test_a_members_name_never_leads_out_of_the_output(run, audio, tmp_path):
    tar_of(tmp_path / "a.tar", {"../up.wav": audio[0], f"{tmp_path}/root.wav": audio[1], "a/../../b.wav": audio[2]})
    run("transcribe", tmp_path / "a.tar", "--output", tmp_path / "deep/out")
    assert [path.parent for path in tmp_path.rglob("*.txt")] == [tmp_path / "deep/out"] * 3


def test_samples_as_people_pack_them(run, audio, tmp_path, monkeypatch):
    monkeypatch.setattr(held, "_BYTES_IN_MEMORY", 1000)
    accept_any_alignment(monkeypatch)
    fields = json.dumps({"Sentence": "ab", "start": 90.0, "end": 99.0, "offset": 90, "id": 7, "path": "x"}).encode()
    members = [
        ("./x/a.JSON", fields),
        ("./x/a.WAV", audio[0]),
        ("b.1.wav", audio[1]),
        ("b.1.txt", b"\xef\xbb\xbfcd\r\n"),
    ]
    members += [("b.2.wav", audio[2]), ("b.2.txt", b"dab"), ("c.wav", audio[3]), ("c.txt", b"bad")]
    joined = b"".join(tar_of(tmp_path / "a.tar", part).read_bytes() for part in (members[:6], members[6:]))
    (tmp_path / "a.tar").write_bytes(joined)
    assert rows_in(run("align", tmp_path / "a.tar"), "id", "text") == [
        ["x/a", "ab"],
        ["b.1", "cd"],
        ["b.2", "dab"],
        ["c", "bad"],
    ]


def test_nemos_clips_may_share_a_member_and_one_that_is_missing_is_named(run, corpus, tmp_path, caplog):
    (tmp_path / "sharded_manifests").mkdir()
    tar_of(tmp_path / "audio_0.tar", {"a.wav": (source := corpus / "clip02.wav").read_bytes()})
    spans = [{"duration": 0.2}, {"offset": 0.2, "duration": 0.3}]
    rows = [{"audio_filepath": name} | span for name, span in zip(("a.wav", "a-sub1.wav"), spans, strict=True)]
    (tmp_path / "sharded_manifests/manifest_0.json").write_text(
        "\n".join(map(json.dumps, [*rows, {"audio_filepath": "z.wav"}]))
    )
    found = rows_in(run("transcribe", tmp_path, "--format=jsonl", status=1), "duration", "words")
    (tmp_path / "m.jsonl").write_text("\n".join(json.dumps({"audio_filepath": str(source)} | span) for span in spans))
    assert found == rows_in(run("transcribe", tmp_path / "m.jsonl", "--format=jsonl"), "duration", "words")
    assert "audio_0.tar/z is not there" in caplog.text


def test_a_tar_beside_its_unpacked_audio_is_no_input(run, audio, tmp_path):
    tar_of(tmp_path / "download.tar", {"a.wav": audio[0]})
    (tmp_path / "a.wav").write_bytes(audio[0])
    assert rows_in(run("transcribe", tmp_path, "--format=jsonl"), "audio") == [[str(tmp_path / "a.wav")]]


def test_paths_with_brackets_links_and_parents(run, audio, tmp_path, monkeypatch):
    for name in ("tars [1]", "here"):
        (tmp_path / name).mkdir()
    (tmp_path / "tars [1]/a.tar").symlink_to(tar_of(tmp_path / "blob", {"a.wav": audio[0]}))
    monkeypatch.chdir(tmp_path / "here")
    for data in ("../tars [1]", "../tars [1]/a.tar"):
        for flags in ([], ["--overwrite"]):
            run("transcribe", data, "--shard=0/1", "--output=../parts [x]", *flags)
        assert rows_in(run("merge", "../parts [x]", "--format=jsonl"), "audio") == [["../tars [1]/a.tar/a.wav"]]
        assert len(list((tmp_path / "parts [x]").rglob("results-*"))) <= 2
