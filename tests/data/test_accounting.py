"""Every audio file and every row under a corpus's path is used or accounted for."""

import json
import os
import zlib
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_gaudi.cli import main
from optimum_gaudi.data.audio.waveforms import load
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions
from optimum_gaudi.errors import UsageError
from optimum_gaudi.recipes.ctc import CTCRecipe

from ..helpers import finetune, tones, write_corpus
from . import test_corpus
from .test_corpus import RAMP, clips, rows, wav

CLIP = wav(RAMP[:800])


def write(root, files):
    """Each `CLIP` becomes a recording of its own, as a copy of a held-out clip would not be trained on."""
    own = {name: wav(RAMP[zlib.crc32(name.encode()) % 30_000 :][:800]) for name in files if files[name] is CLIP}
    return test_corpus.write(root, files | own)


def chosen(root, do_train=False, **flags):
    """What `finetune` trains and evaluates on."""
    args = SimpleNamespace(
        do_train=do_train, do_eval=False, eval_strategy="no", follows_evaluation=False, output_dir=""
    )
    args.resume_from_checkpoint = None
    args.main_process_first = lambda desc: nullcontext()
    model = SimpleNamespace(model_name_or_path="none", cache_dir=None)
    return CTCRecipe(model, CTCRecipe.arguments[1](dataset_name=str(root), **flags), args).select()


def ids(found):
    return sorted(clip.id for clip in found)


def sidecars(*names):
    return {f"{name}{ending}": content for name in names for ending, content in ((".wav", CLIP), (".txt", "ab"))}


@pytest.fixture
def run(checkpoint, capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert main([*map(str, words), f"--model={checkpoint}"]) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else json.loads(printed.out) if "--json" in words else printed.out

    return run


@pytest.mark.parametrize("name", ["eval.csv", "test.jsonl", "metadata.csv"])
def test_a_report_in_the_corpus_is_not_the_corpus(run, tmp_path, name):
    write(tmp_path, {"a.wav": wav(tones("ab cd")), "a.txt": "ab cd"})
    first = run("evaluate", tmp_path, "--json", "--output", tmp_path / name)
    assert run("evaluate", tmp_path, "--json")["wer"] == first["wer"] > 0
    assert "is a report of evaluate" in run("evaluate", tmp_path / name, status=2)


def test_our_transcripts_beside_the_audio_are_data_only_once_they_are_corrected(run, tmp_path, caplog):
    write(tmp_path, {"a.wav": wav(tones("ab cd")), "b.wav": wav(tones("dab"))})
    run("transcribe", tmp_path, "--output", tmp_path)
    run("transcribe", tmp_path, "--output", tmp_path / "test.jsonl")
    assert "3 other files that optimum-gaudi wrote" in run("evaluate", tmp_path, status=2)
    (tmp_path / "a.txt").write_text("ab cd")
    assert run("evaluate", tmp_path, "--json", status=1)["clips"] == 1


def test_a_manifest_speaks_only_for_its_own_folder(run, tmp_path, caplog):
    files = {"a.wav": CLIP, "monday/b.wav": CLIP, "old/c.wav": CLIP, "old/d.wav": CLIP}
    write(tmp_path, files | {"old/metadata.csv": "file_name,text\nc.wav,x\n"})
    assert sorted(line.split("\t")[0] for line in run("transcribe", tmp_path).splitlines()) == ["a", "b", "c"]
    assert "Layout metadata (old/metadata.csv) and loose" in caplog.text
    assert f"1 audio files that no manifest lists ({tmp_path}/old/d.wav)" in caplog.text


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("start,end", ["0,0.5", "1,1.25"]),
        ("Start Time,End Time", ["0:00.0,00:00:00.5", '"00:00:01,000",0:01.25']),
        ("start_ms,end_ms", ["0,500", "1000,1250"]),
        ("begin,duration", ["0,0.5", "1,0.25"]),
        ("offset,end", [",0.5", "1,1.25"]),
    ],
)
def test_start_and_end_make_segments(tmp_path, header, times):
    manifest = f"file_name,{header},text\n" + "".join(f"a.wav,{each},x\n" for each in times)
    first, second = clips(write(tmp_path, {"a.wav": wav(), "metadata.csv": manifest}))
    np.testing.assert_array_equal(load(first, 16_000), RAMP[:8000])
    np.testing.assert_array_equal(load(second, 16_000), RAMP[16_000:20_000])


def test_clips_that_were_cut_at_those_times_already_are_heard_whole(tmp_path):
    manifest = "file_name,begin_time,end_time,text\na.wav,0.2,2.2,x\nb.wav,71,73,y\n"
    found = clips(write(tmp_path, {"a.wav": wav(), "b.wav": wav(), "metadata.csv": manifest}))
    assert [len(load(clip, 16_000)) for clip in found] == [32_000] * 2


def test_an_end_before_its_start_is_refused(tmp_path):
    with pytest.raises(UsageError, match="line 2, ends at 1 s, before its start"):
        clips(write(tmp_path, {"metadata.csv": "file_name,start,end,text\na.wav,2,1,x\n"}))


def test_a_row_with_no_split_is_named_or_trained_on(tmp_path, checkpoint, caplog):
    data = write_corpus(tmp_path / "data")
    manifest = (data / "metadata.csv").read_text()
    (data / "metadata.csv").write_text(manifest.replace(",train", ",", 1))
    assert finetune(checkpoint, data, tmp_path / "run", max_steps=1)["train_samples"] == 13
    assert json.loads((tmp_path / "run/left_out.jsonl").read_text())["audio"] == str(data / "clip00.wav")
    assert "Clips: test 5, train 13, no split 1." in caplog.text and "1 audio files in no split" in caplog.text
    (data / "metadata.csv").write_text(manifest.replace(",train", ","))
    assert (len(chosen(data).train), len(chosen(data).evaluation)) == (14, 5)


@pytest.mark.parametrize("names", [("a", "b", "test/c"), ("x/train/a", "x/train/b", "x/Test/c"), ("a", "b", "dev/c")])
def test_a_held_out_folder_is_held_out(tmp_path, names):
    found = chosen(write(tmp_path, sidecars(*names)))
    assert (ids(found.train), ids(found.evaluation)) == (["a", "b"], ["c"])


def test_a_test_folder_alone_is_trained_on_only_if_it_is_named(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("corpus"), sidecars("test/c"))
    with pytest.raises(UsageError, match="--train_split_name"):
        chosen(root)
    assert ids(chosen(root, train_split_name="test").train) == ids(chosen(root / "test").train) == ["c"]


@pytest.mark.parametrize("spelled", ["b.wav", "./x/../b.wav", "{}/b.wav"])
def test_a_test_clip_is_not_trained_on_even_where_nothing_is_evaluated(tmp_path, spelled):
    train = f"path,text\na.wav,x\n{spelled.format(tmp_path)},y\n"
    write(tmp_path, {"a.wav": CLIP, "b.wav": CLIP, "x/y": "", "train.csv": train, "test.csv": "path\nb.wav\n"})
    assert ids(chosen(tmp_path, do_train=True).train) == ["a"]


def test_two_manifests_that_disagree_are_refused_with_the_flag_that_decides(tmp_path):
    files = {"metadata.csv": "path,text\na.wav,x\nb.wav,y\n", "train.csv": "path,text\na.wav,x\n"}
    write(tmp_path, files | {"a.wav": CLIP, "b.wav": CLIP})
    assert ids(chosen(tmp_path).train) == ["a", "b"]
    write(tmp_path, {"test.csv": "path,text\nb.wav,y\n"})
    with pytest.raises(
        UsageError, match=r"metadata.csv and test.csv, train.csv .* --layout metadata or --layout tables"
    ):
        chosen(tmp_path)
    assert ids(chosen(tmp_path, layout="tables").train) == ["a"]
    assert ids(clips(tmp_path, needs=None)) == ["a", "b"]


@pytest.mark.parametrize("second", ["validation.tsv", "Valid.TSV", "test_noisy.tsv"])
def test_any_split_beside_common_voices_clips_is_seen(tmp_path, second):
    files = {"train.tsv": "path\tsentence\na.wav\tx\n", second: "path\tsentence\nb.wav\ty\n"}
    found = chosen(write(tmp_path, files | {"clips/a.wav": CLIP, "clips/b.wav": CLIP}))
    assert (ids(found.train), ids(found.evaluation)) == (["a"], ["b"])


@pytest.mark.parametrize("layout", ["loose", "one manifest", "a manifest each"])
def test_a_speaker_called_dev_is_not_taken_for_a_split(run, tmp_path, layout):
    names = ["Anna/a", "Bob/b", "Dev/c"]
    manifests = {
        "loose": sidecars(*names),
        "one manifest": {"metadata.csv": "path,text\n" + "".join(f"{name}.wav,x\n" for name in names)},
        "a manifest each": {f"{name[:-2]}/metadata.csv": f"path,text\n{name[-1]}.wav,x\n" for name in names},
    }
    write(tmp_path, manifests[layout] | {f"{name}.wav": CLIP for name in names})
    assert "--split Dev or --split all" in run("evaluate", tmp_path, status=2)
    assert [run("evaluate", tmp_path, "--json", "--split", split)["clips"] for split in ("all", "Dev")] == [3, 1]
    with pytest.raises(UsageError, match="--eval_split_name Dev or --train_split_name all"):
        chosen(tmp_path)
    assert ids(chosen(tmp_path, train_split_name="all").train) == ["a", "b", "c"]
    assert ids(chosen(tmp_path, eval_split_name="Dev").train) == ["a", "b"]


def test_a_class_may_be_called_train(tmp_path):
    write(tmp_path, {"bus/a.wav": CLIP, "train/b.wav": CLIP})
    assert [(clip.label, clip.split) for clip in clips(tmp_path, needs="label")] == [("bus", None), ("train", None)]


@pytest.mark.parametrize("hidden", [".ipynb_checkpoints", "__MACOSX"])
@pytest.mark.parametrize("name", ["train_manifest-checkpoint.json", "metadata.jsonl"])
def test_hidden_folders_are_never_data(tmp_path, hidden, name):
    row = '{"audio_filepath": "a.wav", "text": "x"}\n'
    write(tmp_path, {"train_manifest.json": row, f"{hidden}/{name}": row, "a.wav": CLIP, f"{hidden}/a.wav": CLIP})
    assert rows(tmp_path) == [("a", "a.wav", "x", "train")]


@pytest.mark.parametrize(
    "files",
    [
        {"A.txt": "x", "training_log.csv": "step,loss\n1,0.5\n"},
        {"A.txt": "x", "eval_results.jsonl": '{"wer": 0.5}\n'},
        {"A.TXT": "x"},
        {"a.txt": "x"},
        {"A.wav.txt": "x"},
    ],
    ids=lambda files: list(files)[-1],
)
def test_a_text_beside_its_clip_is_found(tmp_path, files):
    assert rows(write(tmp_path, files | {"A.wav": CLIP})) == [("A", "A.wav", "x", None)]


@pytest.mark.parametrize(
    "lines",
    [
        ['LJ1|"Dr. No, 1|"Doctor No, one', 'LJ2|he said "x"|he said "x"'],
        ['LJ1|"Doctor No, one', 'LJ2|he said "x"'],
        ['wavs/LJ1.wav|"Doctor No, one|7', 'wavs/LJ2.wav|he said "x"|8'],
        ['LJ1|an|"Doctor No, one', 'LJ2|bo|he said "x"'],
        ["Readings||", "||", 'LJ1|"Doctor No, one', 'LJ2|"he said ""x"""'],
        ['"LJ1"|"""Doctor No, one"', '"LJ2"|"he said ""x"""'],
        ["sep=;", 'LJ1;"""Doctor No, one"', 'LJ2;"he said ""x"""'],
        ['LJ1,"""Doctor No, one"', 'LJ2,"he said ""x"""'],
        ['LJ1\t"Doctor No, one', 'LJ2\the said "x"'],
    ],
)
def test_ljspeech(tmp_path, lines):
    write(tmp_path, {"metadata.csv": "\n".join(lines), "wavs/LJ1.wav": CLIP, "wavs/LJ2.wav": CLIP})
    assert rows(tmp_path) == [
        ("LJ1", "wavs/LJ1.wav", '"Doctor No, one', None),
        ("LJ2", "wavs/LJ2.wav", 'he said "x"', None),
    ]


def test_commas_in_the_text_of_a_table_without_a_header_are_refused(tmp_path):
    write(tmp_path, {"metadata.csv": "LJ1,well, well\nLJ2,so", "wavs/LJ1.wav": CLIP, "wavs/LJ2.wav": CLIP})
    with pytest.raises(UsageError, match="line 2, has 2 fields where others have 3"):
        clips(tmp_path)


def test_common_voice_saved_with_every_cell_quoted(tmp_path):
    write(tmp_path, {"train.tsv": '"path"\t"sentence"\n"a.wav"\t"so it is"\n', "clips/a.wav": CLIP})
    assert rows(tmp_path) == [("a", "clips/a.wav", "so it is", "train")]


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "{}"},
        {"wav.scp": "a a.wav", "text": "a {}"},
        {"1-2.trans.txt": "a {}"},
        {"train.tsv": ".\na.wav\t800", "train.wrd": "{}"},
    ],
)
def test_every_layout_reads_text_alike(tmp_path, files):
    write(tmp_path, {"a.wav": CLIP} | {name: each.format("cafe\u0301\xa0au lait\0") for name, each in files.items()})
    assert [clip.text for clip in clips(tmp_path)] == ["caf\xe9 au lait"]


@pytest.mark.parametrize("total", ["Total,,2.0", "SUM:,2 clips,2.0", ",,2.0", ",Total,2.0", "Grand total"])
def test_a_row_of_totals_is_passed_over(run, tmp_path, total):
    write(tmp_path, {"a.wav": wav(tones("ab cd")), "metadata.csv": f"file_name,text,duration\na.wav,ab,0.5\n{total}\n"})
    report = run("check", tmp_path, "--json")
    assert (report["clips"], report["passed_over"][0]["name"]) == (1, f"{tmp_path}/metadata.csv, line 3")


@pytest.fixture
def call(tmp_path):
    soundfile.write(tmp_path / "call.wav", np.stack([tones("ab cd"), tones("dab a")], 1), 16_000, "FLOAT")
    return tmp_path / "call.wav"


@pytest.mark.parametrize(
    ("column", "values"),
    [("channel_selector", "01"), *(("channel", each) for each in ("01", "AB", "12", ["0.0", "1.0"]))],
)
def test_each_channel_of_a_call_has_its_own_row(run, call, tmp_path, column, values):
    (tmp_path / "calls.csv").write_text(f"file_name,{column}\n" + "".join(f"call.wav,{value}\n" for value in values))
    expected = "".join(f"call-ch{n}\t{run('transcribe', call, '--channel', n)}" for n in range(2))
    run("transcribe", tmp_path / "calls.csv", "--output", tmp_path / "out.txt")
    assert (tmp_path / "out.txt").read_text() == expected == run("transcribe", call, "--channel", "each")
    assert len({line.split("\t")[1] for line in expected.splitlines()}) == 2


@pytest.mark.parametrize("value", ["BBC", "1"])
def test_a_channel_that_is_none_of_the_files_is_ignored(tmp_path, value):
    (clip,) = clips(write(tmp_path, {"a.wav": CLIP, "metadata.csv": f"file_name,text,channel\na.wav,x,{value}\n"}))
    assert len(load(clip, 16_000)) == 800


@pytest.mark.parametrize("command", ["train-classifier", "pretrain"])
def test_check_agrees_with_the_other_commands(run, checkpoint, tmp_path, command):
    for index in range(9):
        write(tmp_path, {f"data/{('yes', 'no')[index % 2]}/{index}.wav": wav(tones("abcd" * (2 + index) + "a"))})
    flags = ["--per_device_train_batch_size=2", "--max_graphs=2"]
    flags += ["--max_duration_in_seconds=2"] if command == "pretrain" else ["--max_length_seconds=2"]
    report = run("check", tmp_path / "data", "--json", *flags, *["--command=pretrain"] * (command == "pretrain"))
    paths = [
        f"--model_name_or_path={checkpoint}",
        f"--dataset_name={tmp_path / 'data'}",
        f"--output_dir={tmp_path / 'o'}",
    ]
    assert main([command, *paths, *flags, "--max_steps=1", "--report_to=none", "--bf16=False"]) == 0
    results = json.loads((tmp_path / "o/all_results.json").read_text())
    assert (report["command"], report["padding"]) == (command, results["train_padding"])
    assert sum(bucket["clips"] for bucket in report["buckets"]) == results["train_samples"]


def _table(names, delimiter=","):
    return f"path{delimiter}text\n" + "".join(f"{name}{delimiter}x\n" for name in names)


def _tree(layout, train, test, case):
    """The files of a corpus whose clips have these stems, and the paths of its clips by stem."""
    folders = {"train": case("train"), "test": case("test")}
    split_of = dict.fromkeys(train, "train") | dict.fromkeys(test, "test")
    by_split = {"train": train, "test": test}
    paths = {stem: f"{folders[split]}/{stem}{case('.wav')}" for stem, split in split_of.items()}
    if layout in ("loose", "loose beside test"):
        paths |= {stem: f"{stem}.wav" for stem in train if layout != "loose"}
        return {path[:-4] + case(".txt"): "x" for path in paths.values()}, paths
    if layout == "metadata each":
        listed = {split: [Path(paths[stem]).name for stem in stems] for split, stems in by_split.items() if stems}
        return {f"{folders[split]}/{case('metadata.csv')}": _table(names) for split, names in listed.items()}, paths
    if layout == "metadata by folder":
        return {case("metadata.csv"): _table(paths.values())}, paths
    paths = {stem: f"clips/{stem}.wav" for stem in split_of}
    if layout == "split column":
        lines = "".join(f"{paths[stem]},x,{case(split)}\n" for stem, split in split_of.items())
        return {"metadata.csv": f"path,text,split\n{lines}Total,,\n"}, paths
    by_split["train"] = train + test[:1]  # A leak.
    files = {}
    for split, stems in (each for each in by_split.items() if each[1]):
        names = [paths[stem] for stem in stems]
        files |= {
            "tables": {case(f"{split}.csv"): _table(names)},
            "common voice": {case(f"{split}.tsv"): _table([name[6:] for name in names], "\t")},
            "nemo": {f"{split}_manifest.json": "".join(f'{{"audio_filepath": "{n}", "text": "x"}}\n' for n in names)},
            "kaldi": {
                f"{folders[split]}/wav.scp": "".join(f"{stem} {paths[stem]}\n" for stem in stems),
                f"{folders[split]}/text": "".join(f"{stem} x\n" for stem in stems),
            },
        }[layout]
    return files, paths


LAYOUTS = ["loose", "loose beside test", "metadata each", "metadata by folder", "split column"]
LAYOUTS += ["tables", "common voice", "nemo", "kaldi"]
STRAYS = {
    "a clip at the top": {"stray.wav": CLIP},
    "a clip with a text": sidecars("monday/extra"),
    "a clip without an ending": {"bits/bare": CLIP},
    "a clip among the others": {"clips/unlisted.wav": CLIP},
    "an old corpus": {"old/metadata.csv": _table(["listed.wav"]), "old/listed.wav": CLIP, "old/other.wav": CLIP},
    "a deep corpus": {"a/b/c/metadata.csv": _table(["deep.wav"]), "a/b/c/deep.wav": CLIP},
    "a log": {"training_log.csv": "step,loss\n1,2\n", "notes.txt": "x"},
    "hidden copies": {".backup/metadata.csv": _table(["h.wav"]), ".backup/h.wav": CLIP, "._a.wav": CLIP},
    "a report": {"eval.csv": "id,audio,duration,reference,text,wer,cer\na,t0.wav,1,x,y,1,1\n"},
}


@pytest.mark.slow
@settings(max_examples=300)
@given(
    layout=st.sampled_from(LAYOUTS),
    sizes=st.tuples(st.integers(1, 3), st.integers(0, 2)),
    case=st.sampled_from([str.lower, str.upper, str.capitalize]),
    strays=st.sets(st.sampled_from(list(STRAYS))),
)
def test_clips_used_and_reported_are_the_clips_present(tmp_path_factory, layout, sizes, case, strays):
    train, test = ([f"{letter}{index}" for index in range(size)] for letter, size in zip("th", sizes, strict=True))
    files, paths = _tree(layout, train, test, case)
    files |= dict.fromkeys(paths.values(), CLIP) | {
        name: each for kind in strays for name, each in STRAYS[kind].items()
    }
    root = write(tmp_path_factory.mktemp("tree"), files)
    present = {str(root / name) for name, content in files.items() if content == CLIP and not name.startswith(".")}

    def paths_of(found):
        return {os.path.normpath(clip.audio) for clip in found}

    def reported(omissions):
        return {omission.name for omission in omissions if omission.kind == "audio"}

    everything = Corpus.open(root, ReadOptions(needs=None))
    used, left = paths_of(everything.select()), reported(everything.omissions(whole=True))
    assert used | left == present and not used & left

    try:
        found = chosen(root)
    except UsageError as error:  # Only where a test folder lies among others, and none is called train.
        assert layout == "loose beside test" and "--eval_split_name" in str(error)
        found = chosen(root, eval_split_name="test" if test else None, train_split_name=None if test else "all")
    corpus = Corpus.open(root, ReadOptions())
    other_splits = [clip for clip in corpus.select() if clip.split == "old" and "old 1" in corpus.describe()]
    used = paths_of([*found.train, *found.evaluation, *other_splits])
    assert used | paths_of(each.clip for each in found.left_out) | reported(found.omissions) == present
    assert not used & reported(found.omissions)
    assert set(train) <= set(ids(found.train)) and set(test).isdisjoint(ids(found.train))
    assert ids(found.evaluation) == test
