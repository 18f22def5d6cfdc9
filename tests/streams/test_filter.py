"""`filter`, and training on what it keeps."""

import json

import pytest

from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main

from ..shards.conftest import decoded, run  # noqa: F401
from . import corpora
from .corpora import ids_in, rows, train


@pytest.fixture(scope="module")
def clips(checkpoint):
    """Two in three have the text that the model writes, in another case. The others have half of that."""
    found = rows(18, most_words=5)
    texts = Transcriber.from_pretrained(checkpoint, dtype="float32")([row["wav"] for row in found])
    pairs = enumerate(zip(found, texts, strict=True))
    return [row | {"text": text.lower() if n % 3 else text[: len(text) // 2]} for n, (row, text) in pairs]


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("layout", ["files", "webdataset", pytest.param("compressed", marks=pytest.mark.slow)])
def test_it_keeps_what_the_model_confirms_as_a_manifest_to_train_on(layout, clips, run, checkpoint, tmp_path, seen):  # noqa: F811
    corpus, good = (
        getattr(corpora, layout)(tmp_path / "run/data", clips, [11, 7]),
        [x["id"] for x in clips if int(x["id"][1:]) % 3],
    )
    assert "Kept 12 of 18 clips" in run("filter", corpus, "--output", tmp_path / "run/kept.jsonl")
    (tmp_path / "run").rename(moved := tmp_path / "moved")
    kept, rejected = lines(moved / "kept.jsonl"), lines(moved / "kept.rejected.jsonl")
    assert [row["id"] for row in kept] == good and kept[0]["speaker"] == "c-s1"
    assert len(rejected) == 6 and all(
        row["hypothesis"].startswith(row["text"]) and row["cer"] > 0.5 for row in rejected
    )
    assert json.loads(run("evaluate", moved / "kept.jsonl", "--json"))["cer"] == 0
    train(checkpoint, moved / "kept.jsonl", tmp_path / "out", vocabulary="build")
    assert sorted(ids_in(seen)) == sorted(good)


def test_another_threshold_runs_no_model_and_an_edit_is_not_overwritten(clips, run, tmp_path, decoded):  # noqa: F811
    corpus = corpora.files(tmp_path / "data", clips).parent
    first = json.loads(run("filter", corpus, "--output", kept := corpus / "kept.jsonl", "--json"))
    assert first["kept"]["hours"] == pytest.approx(sum(row["duration"] for row in lines(kept)) / 3600)
    assert [row["clips"] for row in first["thresholds"]] == [12] * 7 and len(decoded) == 18
    assert json.loads(run("filter", corpus, "--output", kept, "--json", "--max_cer", 1))["kept"]["clips"] > 12
    assert len(decoded) == 18
    kept.write_text(kept.read_text().replace("c-s1", "Anna"))
    assert "already exists" in run("filter", corpus, "--output", kept, status=2)


@pytest.mark.slow
def test_shards_merge_to_the_same_bytes(clips, run, tmp_path):  # noqa: F811
    corpus = corpora.nemo(tmp_path / "data", clips, [5, 6, 7])
    table = run("filter", corpus, "--output", tmp_path / "one.jsonl")
    for shard in ("0/2", "1/2"):
        run("filter", corpus, "--output", tmp_path / "parts", "--shard", shard)
    assert run("merge", tmp_path / "parts", "--output", tmp_path / "two.jsonl") == table.replace("one.", "two.")
    for ending in ("jsonl", "rejected.jsonl"):
        assert (tmp_path / f"two.{ending}").read_bytes() == (tmp_path / f"one.{ending}").read_bytes()


def test_mistakes(clips, checkpoint, tmp_path, capsys):
    corpus, tables = corpora.files(tmp_path / "data", clips), corpora.parquet(tmp_path / "tables", clips, [18])
    for data, output, more, message in (
        (corpus, "kept.csv", [], "ends in .jsonl"),
        (corpus, "kept.jsonl", ["--max_cer", "15"], "such as 0.1 for 10%"),
        (corpus, "data/metadata.jsonl", [], "already exists"),
        (tables, "kept.jsonl", [], "no manifest can name it"),
    ):
        assert main(["filter", str(data), "--model", str(checkpoint), "--output", str(tmp_path / output), *more]) == 2
        assert message in capsys.readouterr().err
