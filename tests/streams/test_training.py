"""Training from streams."""

import json
import shutil
from collections import Counter

import pytest

import optimum_gaudi
from optimum_gaudi.cli import main
from optimum_gaudi.data.streams import survey

from ..helpers import RANDOMNESS, ROOT, history, weights
from ..processes import run_processes
from ..shards.formats import tar_of
from ..transducers import needs_transducers, write_transducer
from ..whisper import write_whisper
from . import corpora
from .corpora import command, ids_in, rows, run_noting, train, webdataset

CLIPS, SIZES = rows(45), [30, 2, 13]
IDS = sorted(row["id"] for row in CLIPS)
slow = pytest.mark.slow


def left_out(output):
    return {row["id"]: row["problem"] for row in map(json.loads, (output / "left_out.jsonl").read_text().splitlines())}


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(survey, "SAMPLED", 12)


@pytest.mark.parametrize("layout", ["webdataset", "compressed", "nemo", "parquet", "files"])
def test_each_pass_has_every_clip_once_in_another_order(layout, checkpoint, tmp_path, seen):
    corpus = getattr(corpora, layout)(tmp_path / "data", CLIPS, SIZES)
    flags = {"streaming": layout in ("parquet", "files") or None, "num_train_epochs": 2, "save_strategy": "epoch"}
    results = train(checkpoint, corpus, tmp_path / "out", gradient_accumulation_steps=2, **flags)
    first, second = (ids := ids_in(seen))[:45], ids[45:]
    assert sorted(first) == sorted(second) == IDS and first != second
    assert (results["epoch"], results["train_samples"], results["train_graphs"]) == (2, 45, 2)
    assert results["train_hours_data"] == pytest.approx(2 * sum(len(row["text"]) for row in CLIPS) / 36_000)
    assert len(list((tmp_path / "out").glob("checkpoint-*"))) == 2


def test_a_streamed_dataset_of_an_unknown_size(checkpoint, tmp_path, seen, small_sample):
    datasets = pytest.importorskip("datasets")
    files = sorted(map(str, corpora.parquet(tmp_path / "data", CLIPS, [15, 15, 15]).iterdir()))
    data = datasets.IterableDatasetDict(train=datasets.IterableDataset.from_parquet(files))
    flags = {"device": "cpu", "bf16": False, "report_to": "none", "per_device_train_batch_size": 5, "max_graphs": 2}
    with pytest.raises(ValueError, match="Set --max_steps"):
        optimum_gaudi.finetune(checkpoint, data, tmp_path / "out", **flags)
    optimum_gaudi.finetune(checkpoint, data, tmp_path / "out", max_steps=14, **flags)
    assert sorted(ids_in(seen)[:45]) == IDS


@pytest.mark.parametrize("layout", ["webdataset", "nemo"])
def test_clips_beyond_the_sample_are_trained_on_or_reported(layout, checkpoint, tmp_path, seen, small_sample, caplog):
    clips = [*rows(200, most_words=2), *rows(1, "long", 1), *rows(1, "odd", 1)]
    clips[-2] = clips[-2] | {"wav": rows(9, "x", 30)[0]["wav"], "text": rows(9, "x", 30)[0]["text"]}
    clips[-1]["text"] = "\N{SNOWMAN}" * len(clips[-1]["text"])
    corpus = getattr(corpora, layout)(tmp_path / "data", clips, [101, 101])
    train(checkpoint, corpus, out := tmp_path / "out", max_graphs=3, shuffle_buffer_size=90)
    lost = {"odd0": "with characters outside the vocabulary"}
    lost |= {"long0": "that fit no bucket"} if layout == "webdataset" else {}  # A manifest shows it in advance.
    assert left_out(out) == lost and sorted([*ids_in(seen), *lost]) == sorted(row["id"] for row in clips)
    assert len({str(json.loads(line)[0]) for line in seen}) <= 3 and "Left out so far: 1 clips with char" in caplog.text


def test_a_vocabulary_has_every_letter_of_the_manifests(checkpoint, tmp_path, small_sample):
    clips = [*CLIPS[:-1], CLIPS[-1] | {"text": "\N{GREEK SMALL LETTER PI}" * len(CLIPS[-1]["text"][:1])}]
    train(
        checkpoint,
        corpora.parquet(tmp_path / "data", clips, SIZES),
        tmp_path / "out",
        streaming=True,
        vocabulary="build",
        max_steps=1,
    )
    assert "\N{GREEK SMALL LETTER PI}" in json.loads((tmp_path / "out/vocab.json").read_text())


def test_the_run_stops_when_a_tenth_is_left_out(checkpoint, tmp_path, small_sample, capsys):
    clips = [*rows(20), *(row | {"text": "\N{SNOWMAN}"} for row in rows(20, "odd"))]
    assert main(command(checkpoint, webdataset(tmp_path / "data", clips, [40]), tmp_path / "out")) == 2
    assert "has been left out, in clips with characters outside the vocabulary. Spell" in capsys.readouterr().err


def damaged(folder):
    clips = [CLIPS[0] | {"wav": b"no audio"}, *CLIPS[1:]]
    whole = (last := webdataset(folder, clips, SIZES) / "part-002.tar").read_bytes()
    last.write_bytes(whole[: whole.index(b"c40.wav") + 600])
    return folder, sorted(f"c{n}" for n in range(1, 40))


def test_a_damaged_shard_and_member_are_counted_and_skipped(checkpoint, tmp_path, seen):
    corpus, readable = damaged(tmp_path / "data")
    train(checkpoint, corpus, tmp_path / "out")
    assert sorted(ids_in(seen)) == readable
    assert left_out(tmp_path / "out") == {"c0": "unreadable", "part-002.tar": "unreadable"}


def test_splits_go_by_the_shards_names_and_a_leak_is_left_out(checkpoint, tmp_path, seen):
    held = [*rows(5, "t"), CLIPS[3] | {"id": "copy"}]
    webdataset(webdataset(tmp_path / "data", CLIPS, SIZES, "train"), held, [4, 2], "test")
    results = train(checkpoint, tmp_path / "data", tmp_path / "out")
    assert (results["eval_split"], results["eval_samples"]) == ("test", 6)
    assert sorted([*ids_in(seen), "c3"]) == IDS and left_out(tmp_path / "out") == {"c3": "also in the evaluation split"}


@pytest.mark.parametrize("layout", ["webdataset", "nemo", "files"])
def test_a_streams_held_out_speakers_are_those_of_the_files(layout, checkpoint, tmp_path, seen):
    corpus = getattr(corpora, layout)(tmp_path / "data", CLIPS, SIZES)
    results = train(checkpoint, corpus, tmp_path / "out", validation_split_percentage=10)
    held = set(IDS) - set(ids_in(seen))
    assert {int(id[1:]) % 7 for id in held} == {4} and len(held) == results["eval_samples"] >= 6
    assert results["eval_split"] == "of held-out speakers"


@pytest.mark.parametrize(
    "layout", ["webdataset", pytest.param("compressed", marks=slow), pytest.param("parquet", marks=slow)]
)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(layout, checkpoint, tmp_path, seen):
    corpus = getattr(corpora, layout)(tmp_path / "data", CLIPS, SIZES)
    flags = RANDOMNESS | {"streaming": True, "num_train_epochs": 2, "save_steps": 1, "logging_steps": 1}
    flags |= {"speed_factors": 0.9, "gradient_accumulation_steps": 2}
    whole, batches = train(checkpoint, corpus, tmp_path / "whole", **flags), list(seen)
    for step in (2, 5, len(batches) // 4, len(batches) // 2):
        seen.clear()
        shutil.copytree(tmp_path / f"whole/checkpoint-{step}", (out := tmp_path / str(step)) / f"checkpoint-{step}")
        again = train(checkpoint, corpus, out, "--resume_from_checkpoint", **flags)
        assert list(seen) == batches[2 * step :] and again["train_hours_data"] == whole["train_hours_data"]
        assert all(each.equal(weights(out)[name]) for name, each in weights(tmp_path / "whole").items())


def test_a_changed_stream_or_a_newer_format_is_refused(checkpoint, tmp_path, capsys):
    train(checkpoint, corpus := webdataset(tmp_path / "data", CLIPS, SIZES), out := tmp_path / "out", max_steps=2)
    assert main(command(checkpoint, corpus, out, "--resume_from_checkpoint", max_steps=3, shuffle_buffer_size=9)) == 2
    assert "the shuffle buffer has changed from 20 to 9" in capsys.readouterr().err
    record = json.loads((file := out / "checkpoint-2/gaudi_checkpoint.json").read_text())
    file.write_text(json.dumps(record | {"stream": record["stream"] | {"format": 2}}))
    assert main(command(checkpoint, corpus, out, "--resume_from_checkpoint", max_steps=3)) == 2
    assert "newer release" in capsys.readouterr().err


def logs(prefix, ranks):
    return [prefix.with_name(f"{prefix.name}{rank}").read_text().splitlines() for rank in range(ranks)]


@slow
@pytest.mark.parametrize("sizes", [[45], SIZES, "damaged"], ids=str)
def test_two_ranks_take_the_same_shapes_and_every_clip_once(sizes, checkpoint, tmp_path):
    corpus, ids = (
        damaged(tmp_path / "data") if sizes == "damaged" else (webdataset(tmp_path / "data", CLIPS, sizes), IDS)
    )
    words = command(checkpoint, corpus, tmp_path / "out", shuffle_buffer_size=10, workers=1)
    assert run_processes(run_noting, words, tmp_path / "log", ranks=2) == [0, 0]
    first, second = logs(tmp_path / "log", 2)
    assert [json.loads(line)[0] for line in first] == [json.loads(line)[0] for line in second]
    assert sorted(ids_in(first + second)) == ids and abs(len(ids_in(first)) - len(ids_in(second))) <= 3


@slow
def test_killed_ranks_resume_bit_for_bit_or_with_another_number_lose_no_clip(checkpoint, tmp_path, seen, caplog):
    corpus, flags = (
        webdataset(tmp_path / "data", CLIPS, SIZES),
        RANDOMNESS | {"shuffle_buffer_size": 8, "save_steps": 3},
    )

    def run(name, killed_at=None):
        words = command(checkpoint, corpus, tmp_path / name, "--resume_from_checkpoint", **flags)
        return run_processes(run_noting, words, tmp_path / f"{name}-log", killed_at, ranks=2)

    assert run("whole") == [0, 0] and all(run("killed", 4))
    before = ids_in(line for log in logs(tmp_path / "killed-log", 2) for line in log[:3])
    shutil.copytree(tmp_path / "killed", tmp_path / "alone")
    assert run("killed") == [0, 0]
    assert all(each.equal(weights(tmp_path / "killed")[name]) for name, each in weights(tmp_path / "whole").items())
    assert train(checkpoint, corpus, tmp_path / "alone", "--resume_from_checkpoint", **flags)["epoch"] == 1
    assert sorted({*before, *ids_in(seen)}) == IDS and len(before) + len(ids_in(seen)) <= 45 + 16
    assert "had 2 ranks and has 1 now, so the order of its batches differs" in caplog.text


@slow
def test_shards_in_s3_give_the_local_weights_and_an_outage_stops_the_run(checkpoint, tmp_path, s3, capsys, monkeypatch):
    corpus = corpora.nemo(tmp_path / "data", CLIPS, SIZES)
    for name, place in (("local", corpus), ("store", url := s3.put(corpus, "data"))):
        train(checkpoint, place, tmp_path / name)
    assert all(each.equal(weights(tmp_path / "store")[name]) for name, each in weights(tmp_path / "local").items())
    train(checkpoint, s3.put(corpora.parquet(tmp_path / "tables", CLIPS, SIZES), "tables"), tmp_path / "other")
    train(checkpoint, s3.put(corpora.files(tmp_path / "files", CLIPS).parent, "files"), tmp_path / "third", max_steps=2)

    def fail(*_):
        s3.fault = lambda method, path: ("400 Bad Request", "Gone") if path.endswith(".tar") else None

    monkeypatch.setattr("optimum_gaudi.training.batches.streamed.StreamedBatches.begin", fail)
    assert main(command(checkpoint, url, tmp_path / "stopped")) == 2 and "Cannot reach" in capsys.readouterr().err


@slow
@pytest.mark.parametrize(
    "recipe", ["whisper", pytest.param("transducer", marks=needs_transducers), "train-classifier", "pretrain"]
)
def test_every_recipe_streams(recipe, checkpoint, tmp_path, seen):
    clips = [row | {"label": row["text"][0]} for row in rows(24, most_words=2)]
    models = {
        "whisper": write_whisper,
        "transducer": lambda folder: write_transducer(folder, encoder={"subsampling_factor": 4}),
    }
    model = models[recipe](tmp_path / "model") if recipe in models else checkpoint
    own = {"whisper": {"language": "en"}, "pretrain": {"min_duration_in_seconds": 0, "mask_time_length": 2}}.get(
        recipe, {}
    )
    words = command(model, webdataset(tmp_path / "data", clips, [20, 4]), tmp_path / "out", workers=1, **own)
    if recipe == "pretrain":
        words[1:3] = "--config_name", str(ROOT / "examples/speech-pretraining/small.json")
    assert main(["finetune" if recipe in models else recipe, *words[1:], "--validation_split_percentage", "10"]) == 0
    results = json.loads((tmp_path / "out/all_results.json").read_text())
    assert len(set(ids_in(seen))) + results["eval_samples"] == 24 and results["eval_loss"] > 0


def test_several_corpora_count_by_their_size_and_are_scored_each(checkpoint, tmp_path, seen):
    gold = [row | {"split": "test" if n < 3 else "train"} for n, row in enumerate(rows(12, "g"))]
    other = [*CLIPS[:20], gold[0] | {"id": "leak", "split": "train"}, *(x | {"split": "test"} for x in rows(2, "t"))]
    for name, write in (("listed", corpora.files), ("streamed", webdataset)):
        seen.clear()
        second = write(tmp_path / name / "web", [{"split": "train"} | row for row in other], [23])
        first = corpora.files(tmp_path / name / "gold", gold)
        results = train(checkpoint, first, out := tmp_path / name / "out", "--dataset_name", second, logging_steps=2)
        assert sorted(ids_in(seen)) == sorted(row["id"] for row in gold[3:] + CLIPS[:20])
        assert left_out(out) == {"leak": "also in the evaluation split"} and results["eval_samples"] == 5
        for corpus, path in (("gold", first), ("web", second)):
            assert (
                results[f"eval_{corpus}_cer"] == optimum_gaudi.evaluate(out, path, split="test", dtype="float32")["cer"]
            )
        assert results["train_hours_gold"] == pytest.approx(sum(len(row["text"]) for row in gold[3:]) / 36_000)
        assert f"| gold | {results['train_hours_gold']:.4g} |" in (out / "README.md").read_text()
        assert 0 < history(out)[0]["hours_web"] < results["train_hours_web"]


@pytest.mark.parametrize("steps", [60, pytest.param(1000, marks=slow)])
def test_each_corpus_gets_its_weights_share_of_the_audio(checkpoint, tmp_path, steps):
    short, long = corpora.files(tmp_path / "short", rows(9, "s", 1)), webdataset(tmp_path / "long", CLIPS, SIZES)
    flags = {"max_steps": steps, "save_strategy": "no", "shuffle_buffer_size": 20 if steps < 100 else 2000}
    results = train(checkpoint, short, tmp_path / "out", "--dataset_name", long, "--dataset_weights", 3, 7, **flags)
    hours = results["train_hours_short"], results["train_hours_long"]
    print("share", hours[0] / sum(hours))
    assert hours[0] / sum(hours) == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--dataset_weights", 1, 2], "has 2 values for 1 corpora"),
        (["--dataset_name", "b", "--dataset_weights", 1, 0], "Give numbers above 0"),
        (["--dataset_name", "b", "--dataset_weights", 1, "nan"], "Give numbers above 0"),
        (["--dataset_name", "./a"], "twice"),
        (["--streaming", "False"], "can only be streamed"),
        (["--max_train_samples", 3], "A stream has no first clips"),
        (["--validation_split_percentage", 80], "from 0 to 50"),
    ],
    ids=str,
)
def test_mistakes_are_refused_before_the_model_is_loaded(more, message, tmp_path, capsys, monkeypatch, checkpoint):
    (tmp_path / "a").mkdir(), tar_of(tmp_path / "a/0.tar", {}), monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("optimum_gaudi.checkpoints.Checkpoint.model", None)
    assert main(command(checkpoint, "a", "out", *more)) == 2 and message in capsys.readouterr().err


def test_a_corpus_without_a_held_out_split_is_told_of_the_flag(checkpoint, tmp_path, caplog):
    assert "eval_wer" not in train(checkpoint, corpora.files(tmp_path / "data", CLIPS[:8]), tmp_path / "out")
    assert "add --validation_split_percentage" in caplog.text


def test_beside_a_test_split_the_held_out_part_validates(checkpoint, corpus, tmp_path):
    flags = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    results = train(checkpoint, corpus, tmp_path, validation_split_percentage=20, **flags)
    assert (results["eval_split"], results["validation_split"], results["train_samples"]) == (
        "test",
        "of held-out clips",
        11,
    )
    assert Counter(row.get("eval_samples") for row in history(tmp_path))[3] == 1
