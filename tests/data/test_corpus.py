"""Each layout, recognised without a flag."""

import io
import json
import sys

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

from optimum_gaudi.data.audio.waveforms import load
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions
from optimum_gaudi.data.corpora.inputs import Inputs
from optimum_gaudi.errors import UsageError

RAMP = np.arange(32_000, dtype=np.float32) / 32_768


def wav(samples=RAMP):
    soundfile.write(file := io.BytesIO(), samples, 16_000, "FLOAT", format="WAV")
    return file.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def clips(data, split=None, **options):
    return Corpus.open(data, ReadOptions(**options)).select(split)


def rows(root, split=None, **options):
    return [(u.id, u.audio.removeprefix(f"{root}/"), u.text, u.split) for u in clips(root, split, **options)]


def test_librispeech_from_any_level(tmp_path):
    chapter = "LibriSpeech/dev-clean/7/8"
    write(tmp_path, {f"{chapter}/7-8.trans.txt": "7-8-0 IT'S ME\n\n7-8-1 NO\n", f"{chapter}/7-8-1.mp3": ""})
    assert rows(tmp_path) == [
        ("7-8-0", f"{chapter}/7-8-0.flac", "IT'S ME", "dev-clean"),
        ("7-8-1", f"{chapter}/7-8-1.mp3", "NO", "dev-clean"),
    ]
    assert rows(tmp_path / chapter)[0] == ("7-8-0", "7-8-0.flac", "IT'S ME", "dev-clean")


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "file_name,text,split\ntrain/a.wav,x,train\ntest/b.wav,y,test\n"},
        {"metadata.tsv": "file_name\ttext\ntrain/a.wav\tx\ntest/b.wav\ty\n"},
        {
            "train/metadata.csv": "file_name,text\na.wav,x\n",
            "test/metadata.jsonl": '{"file_name": "b.wav", "text": "y"}',
        },
        {"train.csv": "path,sentence\ntrain/a.wav,x\n", "test.csv": "path,sentence\ntest/b.wav,y\n"},
        {"train/a.wav": "", "train/a.txt": "x\n", "test/b.wav": "", "test/b.txt": "y"},
        {
            "train_manifest.json": '{"audio_filepath": "train/a.wav", "text": "x"}',
            "test_manifest.json": '{"audio_filepath": "test/b.wav", "text": "y"}',
            "config.json": "{}",
        },
        {"train.tsv": "train\na.wav\t5\n", "train.wrd": "x\n", "test.tsv": "test\nb.wav\t5\n", "test.ltr": "y |\n"},
        {"train/wav.scp": "a a.wav", "train/text": "a x", "test/wav.scp": "b b.wav", "test/text": "b y"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_one_corpus_in_every_layout(tmp_path, files):
    assert sorted(rows(write(tmp_path, files))) == [
        ("a", "train/a.wav", "x", "train"),
        ("b", "test/b.wav", "y", "test"),
    ]
    assert [len(clips(tmp_path, expression)) for expression in ("test", "train+test", None)] == [1, 2, 2]
    with pytest.raises(UsageError, match=r"no split 'dev'\. Choose among test, train"):
        clips(tmp_path, "train+dev")


def test_columns_can_be_named(tmp_path):
    write(tmp_path, {"metadata.csv": "Sound,text,clean\na.wav,raw,tidy\n"})
    assert rows(tmp_path, audio_column="sound", text_column="clean") == [("a", "a.wav", "tidy", None)]


def test_folders_are_class_labels(tmp_path):
    write(tmp_path, {"train/yes/a.wav": "", "test/no/b.wav": ""})
    assert [(clip.split, clip.label) for clip in clips(tmp_path, needs="label")] == [("test", "no"), ("train", "yes")]


def test_common_voice_keeps_every_row_as_written(tmp_path):
    said = ['"Open', "nan", 'and shut"', '"Whole."', '"He said ""hi""."']
    lines = [f"{text}\tc{number}.mp3\tanna\n" for number, text in enumerate(said)]
    header = "sentence\tpath\tclient_id\n"
    files = {"validated.tsv": header + "".join(lines), "dev.tsv": header + lines[0], "test.tsv": header + lines[1]}
    write(tmp_path / "en", files | {"clips/c0.mp3": "", "clip_durations.tsv": "clip\tduration[ms]\nc0.mp3\t1500\n"})
    found = clips(tmp_path, "validated")
    assert [clip.text for clip in found] == [*said[:4], 'He said "hi".']
    assert (found[0].audio, found[0].speaker, found[0].stated_duration) == (f"{tmp_path}/en/clips/c0.mp3", "anna", 1.5)
    assert [len(clips(tmp_path, split)) for split in (None, "validated+test", "validation")] == [5, 5, 1]
    assert Corpus.open(tmp_path, ReadOptions()).splits_for("validation") == "dev"


def test_nemo_rows_share_a_file_from_another_machine(tmp_path):
    path = "C:\\old\\place\\audio\\long.wav"
    manifest = [{"duration": 0.5}, {"duration": 0.25, "offset": 1}, {"duration": 1, "offset": 1.9}]
    lines = "".join(json.dumps(row | {"audio_filepath": path, "text": "x"}) + "\n" for row in manifest)
    write(tmp_path, {"a.json": lines, "new/audio/long.wav": wav(), "new/long.wav": ""})
    first, second, beyond = clips(tmp_path / "a.json", audio_root=str(tmp_path / "new"))
    np.testing.assert_array_equal(load(first, 16_000), RAMP[:8000])
    np.testing.assert_array_equal(load(second, 16_000), RAMP[16_000:20_000])
    with pytest.raises(UsageError, match=r"reaches 2.9 s, but .* ends at 2.00 s"):
        load(beyond, 16_000)


def test_kaldi_segments_and_speakers(tmp_path):
    files = {"wav.scp": "rec audio/a b.wav\n", "segments": "u1 rec 0.5 1\nu2 rec 1.5 -1\n", "text": "u2 TWO\nu1\n"}
    write(tmp_path / "data/test", files | {"utt2spk": "u1 anna\n"})
    first, second = clips(write(tmp_path, {"audio/a b.wav": wav()}) / "data/test")
    assert (first.id, first.text, first.speaker, second.text) == ("u1", "", "anna", "TWO")
    np.testing.assert_array_equal(load(first, 16_000), RAMP[8000:16_000])
    np.testing.assert_array_equal(load(second, 16_000), RAMP[24_000:])


def test_a_kaldi_command_is_refused_by_name_and_never_run(tmp_path):
    write(tmp_path, {"wav.scp": f"a a.wav\nb touch {tmp_path}/ran |\n", "text": "a x\nb y\n"})
    with pytest.raises(UsageError, match=r"wav.scp, line 2: b is a shell command \(touch"):
        clips(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.tsv": "/x\na.wav\t5\nb.wav\t5\n", "train.wrd": "x\n"}, "1 lines for the 2 clips"),
        ({"wav.scp": "a a.wav", "text": "b x"}, "no line for a"),
        ({"wav.scp": "a a.wav", "text": "u x", "segments": "u a 2 1"}, "segments, line 1"),
        ({"metadata.csv": "", "metadata.jsonl": ""}, "Name the one to read"),
        ({"a.parquet": "cut short"}, "Cannot read .*a.parquet"),
        ({"a.wav": ""}, "No corpus in"),
    ],
)
def test_files_that_do_not_match_are_refused(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        clips(write(tmp_path, files), cache_dir=str(tmp_path / ".cache"))


def audio_dataset(tmp_path):
    """As the Hub has it: an Audio feature with bytes and a stale path, and a class label."""
    (tmp_path / "real.wav").write_bytes(wav(RAMP[:500]))
    audio = [{"bytes": wav(), "path": "/gone/a.wav"}, {"bytes": None, "path": str(tmp_path / "real.wav")}]
    columns = {"file": ["/gone/a.wav"] * 2, "audio": audio, "sentence": ["nan", "y"], "label": [1, 0], "ids": [[1], []]}
    dataset = datasets.Dataset(pyarrow.table(columns))
    return dataset.cast_column("audio", datasets.Audio()).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))


@pytest.mark.parametrize("form", ["memory", "saved", "parquet", "hub"])
def test_datasets_are_read_without_torchcodec(tmp_path, monkeypatch, form):
    monkeypatch.setitem(sys.modules, "torchcodec", None)
    data = datasets.DatasetDict(test=audio_dataset(tmp_path).select([1, 0]))
    if form == "saved":
        data.save_to_disk(data := tmp_path / "saved")
    elif form != "memory":
        (tmp_path / "owner/name/data").mkdir(parents=True)
        data["test"].to_parquet(tmp_path / "owner/name/data/test-00000-of-00001.parquet")
        data = tmp_path / "owner/name"
    if form == "hub":  # The real loader, on a repository's files; only the download is left out.
        local, real, data = str(data), datasets.load_dataset, "owner/name"
        monkeypatch.setattr(datasets, "load_dataset", lambda name, *a, **k: real({data: local}[name], *a, **k))
    found = clips(data, "test", cache_dir=str(tmp_path / "cache"))
    assert [(clip.id, clip.text, clip.label) for clip in found] == [("real", "y", "no"), ("a", "nan", "yes")]
    assert [len(load(clip, 16_000)) for clip in found] == [500, 32_000]


def test_a_dataset_of_arrays_and_a_parquet_manifest(tmp_path):
    audio = [{"array": np.zeros(800), "sampling_rate": 8000}]
    (clip,) = clips(datasets.Dataset.from_dict({"audio": audio, "text": ["x"]}))
    assert (clip.id, clip.duration, len(load(clip, 16_000))) == ("0", 0.1, 1600)
    pyarrow.parquet.write_table(pyarrow.table({"file_name": ["a.wav"], "text": ["x"]}), tmp_path / "metadata.parquet")
    assert rows(tmp_path, cache_dir=str(tmp_path / ".cache")) == [("a", "a.wav", "x", None)]


def test_inputs_keep_their_order_need_no_text_and_get_distinct_ids(tmp_path):
    files = {"z.wav": "", "f/b.FLAC": "", "f/._b.wav": "", "f/notes.txt": "", "f/d/z.mp3": "", "f/bare": wav()}
    write(tmp_path, files | {"c/metadata.csv": "file_name\nq.wav\n", "f/transcripts.jsonl": '{"audio": "old.wav"}'})
    found = Inputs([str(tmp_path / name) for name in ("z.wav", "c", "f")], None, ReadOptions(needs=None)).clips
    assert [utterance.id for utterance in found] == ["z", "q", "b", "bare", "f/d/z"]
