"""Inputs and outputs in S3. The oracle is the same job on a disk."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from optimum_gaudi.data.audio import held
from optimum_gaudi.data.corpora import remote

from ..helpers import files_in, tones
from .s3 import SECRET
from .test_archives import clips, rows_in, shards  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("what", ["folder", "manifest", "glob", "WebDataset", "NeMo", "Shar"])
def test_each_object_is_read_once_and_gives_the_files_texts(run, s3, corpus, shards, what):
    url = s3.put(shards.get(what, corpus), "data") + {"manifest": "/metadata.csv", "glob": "/clip*.wav"}.get(what, "")
    found = run("transcribe", url, "--format=jsonl")
    assert rows_in(found) == rows_in(run("transcribe", corpus, "--format=jsonl"))
    assert all(audio.startswith(f"{s3.url}/data/") for (audio,) in rows_in(found, "audio"))
    assert what != "folder" or sum(path.endswith(".wav") for _, path in s3.requests) == 19
    assert len(set(read := s3.downloads((".wav", ".tar")))) == len(read) == (3 if what in shards else 19)


def test_evaluate_and_check_know_a_stored_corpuss_splits(run, s3, corpus, caplog):
    found, expected = (json.loads(run("evaluate", data, "--json")) for data in (s3.put(corpus, "data"), corpus))
    assert all(found[key] == expected[key] for key in ("wer", "clips", "split")) and len(s3.downloads(".wav")) == 5
    assert f"Corpus {s3.url}/data." in caplog.text
    found, expected = (json.loads(run("check", data, "--json")) for data in (f"{s3.url}/data", corpus))
    assert all(found[key] == expected[key] for key in ("splits", "buckets", "histogram"))


def test_segments_and_channels_of_a_large_object(run, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(held, "_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(remote, "_BYTES_IN_ONE_REQUEST", 1000)
    for folder in ("audio", "lists"):
        (tmp_path / folder).mkdir()
    soundfile.write(tmp_path / "audio/call.wav", np.stack([tones("ab cd dab"), tones("dc ba bad")], 1), 16_000)
    (tmp_path / "lists/m.csv").write_text(
        "path,start,end,channel\n../audio/call.wav,0,0.4,A\n../audio/call.wav,0.2,0.7,B\n"
    )
    keys, url = ("channel", "offset", "duration", "words"), s3.put(tmp_path, "data")
    expected = rows_in(run("transcribe", tmp_path / "lists/m.csv", "--format=jsonl"), *keys)
    assert rows_in(run("transcribe", f"{url}/lists/m.csv", "--format=jsonl"), *keys) == expected
    each = ["--channel=each", "--format=jsonl"]
    assert rows_in(run("transcribe", f"{url}/audio", *each)) == rows_in(run("transcribe", tmp_path / "audio", *each))


@pytest.mark.parametrize("output", ["a.jsonl", "out"])
def test_an_output_in_a_store_is_the_disks_and_keeps_edits(run, s3, corpus, tmp_path, decoded, output):
    run("transcribe", corpus, "--output", tmp_path / "disk" / output)
    run("transcribe", corpus, "--output", f"{s3.url}/texts/{output}")
    s3.files.get(f"{s3.url}/texts", str(tmp_path / "store"), recursive=True)
    shutil.rmtree(next((tmp_path / "store").rglob("*.shards")))
    assert files_in(tmp_path / "store") == files_in(tmp_path / "disk")
    edited = f"{s3.url}/texts/{output}" + "/clip03.txt" * (output == "out")
    s3.files.pipe(edited, content := s3.files.cat(edited).replace(b"\n", b" \n"))
    decoded.clear()
    run("transcribe", corpus, "--output", f"{s3.url}/texts/{output}")
    assert s3.files.cat(edited) == content and not decoded
    s3.files.pipe(f"{s3.url}/mine.jsonl", b"mine")
    assert f"{s3.url}/mine.jsonl already exists" in run(
        "transcribe", corpus, "--output", f"{s3.url}/mine.jsonl", status=2
    )


def test_shards_share_a_folder_in_a_store(run, s3, corpus, shards):
    url = s3.put(shards["Shar"], "data")
    for number in range(3):
        run("transcribe", url, f"--shard={number}/3", "--output", f"{s3.url}/shards")
        assert s3.downloads(".tar") == [f"recording.00000{each}.tar" for each in range(number + 1)]
    run("merge", f"{s3.url}/shards", "--output", f"{s3.url}/a.txt")
    assert s3.files.cat(f"{s3.url}/a.txt").decode() == run("transcribe", corpus)


def test_a_manifest_leads_only_into_stores_that_the_user_named(run, s3, corpus, tmp_path):
    url, local = s3.put(corpus, "data"), corpus / "clip01.wav"
    (tmp_path / "m.csv").write_text(f"path\n{url}/clip01.wav\n")
    assert f"add --allowed_stores {s3.url}" in run("transcribe", tmp_path / "m.csv", status=2) and not s3.requests
    assert run("transcribe", tmp_path / "m.csv", "--allowed_stores", s3.url) == run("transcribe", local)
    for row, store in ((local, "file://"), ("../other/a.wav", "s3://other"), ("../../a.wav", "file://")):
        s3.files.pipe(f"{s3.url}/m.csv", f"path\n{row}\n".encode())
        assert f"--allowed_stores {store}." in run("transcribe", f"{s3.url}/m.csv", status=2)
    for secret in ("s3://key:hush@bucket/a.wav", "http://127.0.0.1:1/a.wav?token=hush", "zip::s3://hush/a.zip"):
        (tmp_path / "m.csv").write_text(f"path\n{secret}\n")
        assert "hush" not in run("transcribe", secret, status=2) + run("transcribe", tmp_path / "m.csv", status=2)


def test_a_missing_object_fails_alone_and_a_replaced_one_is_done_again(run, s3, corpus, tmp_path, caplog):
    url = s3.put(corpus, "data")
    s3.files.rm(f"{url}/clip03.wav")
    run(*(command := ["transcribe", f"{url}/metadata.csv", "--output", tmp_path / "a.txt"]), status=1)
    assert (
        f"{url}/clip03.wav does not exist" in caplog.text and len((tmp_path / "a.txt").read_text().splitlines()) == 18
    )
    s3.files.pipe({f"{url}/clip0{number}.wav": (corpus / "clip05.wav").read_bytes() for number in (3, 4)})
    s3.requests.clear()
    run(*command)
    texts = [line.split("\t")[1] for line in (tmp_path / "a.txt").read_text().splitlines()]
    assert s3.downloads(".wav") == ["clip03.wav", "clip04.wav"] and texts[3] == texts[4] == texts[5]
    assert f"{s3.url}/nothing does not exist" in run("transcribe", f"{s3.url}/nothing", status=2)


@pytest.mark.parametrize("name", ["", "/metadata.csv", "/clip01.wav", "/speech-{000..002}.tar"])
def test_a_refused_key_is_named_as_such_and_never_shown(run, s3, corpus, tmp_path, caplog, capsys, name):
    url = s3.put(corpus, "data")
    s3.fault = lambda *_: ("403 Forbidden", "InvalidAccessKeyId")
    status = 1 if name.endswith((".wav", ".tar")) else 2
    said = run("transcribe", url + name, "--output", tmp_path / "a.jsonl", status=status) + caplog.text
    assert "was refused" in said and "Check the credentials" in said
    assert SECRET not in said + "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())


def test_a_store_that_goes_away_loses_nothing(run, s3, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(s3.files, "retries", 2)
    command, blips = ["transcribe", s3.put(corpus, "data"), "--output", tmp_path / "a.txt"], ["clip02.wav"]

    def fault(method, path):
        is_away = (path[-10:] >= "clip12.wav" and path.endswith(".wav")) or (path[-10:] in blips and blips.pop())
        return is_away and ("503 Slow Down", "SlowDown")

    s3.fault = fault
    assert "Cannot reach" in (said := run(*command, status=2)) and "the same command goes on" in said and not blips
    s3.fault, s3.requests = lambda *_: None, []
    run(*command)
    assert s3.downloads(".wav") == [f"clip{number}.wav" for number in range(12, 19)]
    assert (tmp_path / "a.txt").read_text() == run("transcribe", corpus)
