"""`--shard` and `merge`. The oracle is the single job."""

import json
import shutil
import threading

import pytest
from transformers import PreTrainedModel

import optimum_gaudi
from optimum_gaudi.data.corpora.corpus import ReadOptions
from optimum_gaudi.data.corpora.inputs import Inputs
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.jobs.shards.split import Shard, Split
from optimum_gaudi.jobs.shards.store import Packer

from ..cli.test_crashes import classifier, data, random_models_align  # noqa: F401
from ..helpers import files_in, write_checkpoint, write_corpus
from ..processes import Noted

# ruff: noqa: F811

pytestmark = pytest.mark.slow

JOBS = {
    "lines": (["transcribe"], "a.jsonl"),
    "subtitles": (["transcribe", "--format=srt", "--max_line_width=9"], "out"),
    "evaluate": (["evaluate", "--split=all", "--json"], "a.csv"),
    "align": (["align", "--format=textgrid"], "out"),
    "classify": (["classify"], "a.txt"),
    "embed": (["embed", "--pool=none"], "out"),
}


def without_speed(text):
    report = json.loads(text or "{}")
    for each in (report, *report.get("models", ())):
        each.update(rtfx=0, shapes=0)
    return report


@pytest.mark.parametrize(("job", "total"), [(job, 2) for job in JOBS] + [("lines", 1), ("lines", 3), ("evaluate", 5)])
def test_merged_shards_are_the_single_job(run, data, checkpoint, classifier, tmp_path, job, total):
    (words, output), model = JOBS[job], shutil.copytree(classifier if job == "classify" else checkpoint, tmp_path / "m")
    audio = shutil.copytree(data, tmp_path / "audio")
    expected = run(*words, audio, "--output", tmp_path / "one" / output, model=model)
    for number in range(total):
        assert run(*words, audio, f"--shard={number}/{total}", "--output", tmp_path / "shards", model=model) == ""
    shutil.rmtree(model), shutil.rmtree(audio)
    found = run("merge", tmp_path / "shards", "--json", "--output", tmp_path / "many" / output)
    assert files_in(tmp_path / "many") == files_in(tmp_path / "one") != {}
    assert without_speed(found) == without_speed(expected)


def test_several_models_and_a_classifier_are_scored_from_shards(run, corpus, classifier, tmp_path):
    (labelled := tmp_path / "m.csv").write_text(
        "path,label\n" + "".join(f"{x},LABEL_0\n" for x in corpus.glob("*1.wav"))
    )
    other = write_checkpoint(tmp_path / "other", initializer_range=0.3)
    for name, words, model in (("a", [corpus, f"--model={other}"], {}), ("b", [labelled], {"model": classifier})):
        for shard in ("0/2", "1/2"):
            run("evaluate", *words, "--shard", shard, "--output", tmp_path / name, **model)
        assert without_speed(run("merge", tmp_path / name, "--json")) == without_speed(
            run("evaluate", *words, "--json", **model)
        )


def test_a_shard_reads_only_its_own_audio_and_the_job_takes_over_the_merge(run, corpus, tmp_path, monkeypatch, decoded):
    opened, open = Noted(), Utterance.open
    monkeypatch.setattr(Utterance, "open", lambda clip: opened.append(clip.id) or open(clip))
    seen = []
    for number in range(3):
        run("transcribe", corpus, f"--shard={number}/3", "--output", tmp_path / "shards")
        seen += sorted(set(opened))
        opened.clear()
    assert seen == [f"clip{number:02}" for number in range(19)]
    run("merge", tmp_path / "shards", "--output", tmp_path / "a.jsonl")
    run("transcribe", corpus, "--output", tmp_path / "a.jsonl")
    assert not opened and len(decoded) == 19


def test_a_stopped_shard_does_only_the_rest_and_a_changed_or_mended_file_again(run, tmp_path, decoded, monkeypatch):
    data, put = write_corpus(tmp_path / "data"), Packer.put
    command, good = (
        ["transcribe", data, "--shard=0/1", "--output", tmp_path / "shards"],
        (data / "clip17.wav").read_bytes(),
    )
    (data / "clip17.wav").write_text("no audio")

    def stopping(packer, *row):
        if len(packer._waiting) == 5:
            raise KeyboardInterrupt
        put(packer, *row)

    with monkeypatch.context() as patch:
        patch.setattr(Packer, "put", stopping)
        run(*command, status=130)
    assert "0 unfinished" in run("merge", tmp_path / "shards", status=2)
    decoded.clear()
    run(*command, status=1)
    assert len(decoded) == 13 and len(run("merge", tmp_path / "shards", status=1).splitlines()) == 18
    (data / "clip17.wav").write_bytes(good)
    shutil.copy(data / "clip01.wav", data / "clip02.wav")
    decoded.clear()
    run(*command)
    assert sorted(decoded) == ["clip02", "clip17"] and run("merge", tmp_path / "shards") == run("transcribe", data)


def test_a_shard_may_run_twice_at_once(run, checkpoint, corpus, tmp_path):
    together, summaries, tie = threading.Barrier(2), [], PreTrainedModel.tie_weights

    def shard():
        together.wait()
        summaries.append(optimum_gaudi.transcribe(checkpoint, corpus, tmp_path, shard=(0, 1), batch_size=1, workers=0))

    for thread in [thread.start() or thread for thread in (threading.Thread(target=shard) for _ in range(2))]:
        thread.join()
    assert PreTrainedModel.tie_weights is tie  # transformers replaces it while a model loads.
    assert [each["clips"] for each in summaries] == [19, 19] and run("merge", tmp_path) == run("transcribe", corpus)


def test_merge_names_the_shards_that_do_not_fit(run, corpus, data, tmp_path):
    def shard(number, *flags, inputs=corpus, **options):
        return run("transcribe", inputs, f"--shard={number}/6", "--output", tmp_path / "shards", *flags, **options)

    def refusal(*flags):
        return run("merge", tmp_path / "shards", *flags, status=2)

    assert "no shards" in refusal()
    shard(0), shard(4)
    assert "1-3,5 missing" in refusal()
    (
        shard(1, "--window_seconds=2"),
        shard(2, inputs=data),
        shard(3),
        shard(5, model=write_checkpoint(tmp_path / "other", initializer_range=0.3)),
    )
    assert all(each in refusal() for each in ("1 made with another window_seconds (2.0)", "2 made with other inputs"))
    assert "5 made with another model" in refusal() and "add --overwrite" in shard(1, status=2)
    shard(1, "--overwrite"), shard(2), shard(5, "--overwrite")
    assert run("merge", tmp_path / "shards") == run("transcribe", corpus)
    assert "not made for srt" in refusal("--format=srt", "--output", tmp_path / "srt")
    assert "has shards of 6, not 2" in run(
        "transcribe", corpus, "--shard=0/2", "--output", tmp_path / "shards", status=2
    )
    (pack := next(tmp_path.rglob("*00003*/results-*"))).write_bytes(pack.read_bytes()[:-9])
    assert f"{pack} is damaged" in refusal()
    pack.unlink()
    assert "Run that shard again" in refusal()
    shard(3)
    assert run("merge", tmp_path / "shards") == run("transcribe", corpus)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["transcribe", "--shard=8/8", "--output=out"], "from 0 to N - 1"),
        (["transcribe", "--shard=1", "--output=out"], "Give I/N"),
        (["transcribe", "--shard=0/2"], "is a folder that all shards share"),
        (["transcribe", "--shard=0/2", "--output=a.jsonl"], "is a folder that all shards share"),
        (["transcribe", "--shard=0/2", "--dask=local", "--output=out"], "Use one of them"),
        (["transcribe", "--shard=0/2", "--output=out", "--max_line_count=1"], "is for subtitles"),
        (["transcribe", "a.tar", "--output=a.srt"], "file of its own"),
        (["align", "--shard=0/2", "--output=out", "--cut=corpus"], "--cut cannot be used with --shard"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(run, data, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    assert message in run(words[0], data, *words[1:], status=2) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("total", [1, 2, 7, 40])
def test_the_split_covers_everything_once_and_is_even(corpus, total):
    inputs = Inputs(corpus, None, ReadOptions())
    split, seconds = Split(inputs, inputs.units), [clip.duration for clip in inputs.clips]
    spans = [split.span(Shard(number, total)) for number in range(total)]
    assert [index for span in spans for index in span] == list(range(19))
    assert all(abs(sum(seconds[span.start : span.stop]) - sum(seconds) / total) <= max(seconds) for span in spans)
